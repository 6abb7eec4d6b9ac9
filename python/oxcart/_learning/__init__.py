"""Groups, and the learners that share gradients in them."""
