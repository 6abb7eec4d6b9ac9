"""IMPALA (Espeholt et al., 2018) on Oxcart. Start reading at `__main__.py`."""
