"""How each system is used. The roster imports one only in the process that races it."""

import os

# Rivals read these as they are imported.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Or Ray looks for its own address by the route to a public server.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
    # The setting above turns this off, which leaves a handle usable only within an event loop.
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP="1",
    # Monarch's telemetry.
    ENABLE_OTEL_METRICS="false",
    ENABLE_OTEL_TRACING="false",
    ENABLE_RECORDER_TRACING="false",
    ENABLE_SQLITE_TRACING="false",
    MONARCH_FILE_LOG="off",
)
