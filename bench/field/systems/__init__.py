"""How each system is used. The roster imports one only in the process that races it."""

import os

# Rivals read these as they are imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Or Ray looks for its own address by the route to a public server.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # By default its servers would give way to their callers.
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
    RAY_SERVE_ENABLE_DIRECT_INGRESS="0",  # That mode would start an HTTP proxy that none calls.
    # Monarch's telemetry.
    ENABLE_OTEL_METRICS="false",
    ENABLE_OTEL_TRACING="false",
    ENABLE_RECORDER_TRACING="false",
    ENABLE_SQLITE_TRACING="false",
    MONARCH_FILE_LOG="off",
)
