"""The environment variables that set Ray and Serve up."""

from types import MappingProxyType

SERVE_SETTINGS = MappingProxyType(
    {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
        "RAY_SERVE_STOP_FAILED_ROLLING_UPDATES": "0",
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2",
        "RAY_worker_niceness": "0",
    }
)
"""The same as in configs/llama.yaml, which explains them."""

STOP_MARGIN_SECONDS = 5
"""After a drain, for the errors to reach their clients, and the router to close."""

HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
HOOK = "tailrace.serve.hook.install"
"""Users' config files name it, so it stays where it is."""
NO_HOOK = MappingProxyType({HOOK_VARIABLE: ""})
"""For replicas and ranks, which would inherit it and start a second later."""

QUIET_LOCAL_RAY = MappingProxyType(
    {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on loopback.
        "RAY_LOGGER_LEVEL": "error",
        "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_FLUSH_DRIVER_LOGS": "1",  # Or Ray's report of a death reaches a file only at exit.
    }
)
"""For a Ray instance of our own, whose log should be ours."""
