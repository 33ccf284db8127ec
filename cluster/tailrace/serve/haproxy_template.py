"""Our changes to the Jinja template from which Serve writes HAProxy's configuration."""

import json

from tailrace.api import errors
from tailrace.errors import EngineDeadError

SILENT_CLIENT_SECONDS = 10

_UNAVAILABLE = "the server is starting, restarting or stopping; its log says which"

_NEWEST_AND_DEFAULT_BACKENDS = """
backend newest_process
    option http-server-close
    errorfile 503 {{ config.unavailable_file }}
    server newest {{ config.frontend_host | replace('*', '127.0.0.1') }}:{{ config.frontend_port }}
backend default_backend
    {%- if not backends %}
    http-request return status 503 errorfile {{ config.unavailable_file }}
    {%- endif %}
"""

_ROUTER_BACKEND = """\
    {#- An application that is being deleted has lost the name of its ingress. #}
    {%- set is_ours = backend.ingress_deployment_name in ("Router", "") %}
    {%- if is_ours %}
    errorfile 502 {{ config.unavailable_file }}
    errorfile 503 {{ config.unavailable_file }}
    retries {{ [backend.servers | length, 1] | max }}
    {%- if backend.servers | length > 1 %}
    # A router that dies takes connections until its memory is freed. Calls that store are not safe.
    retry-on conn-failure empty-response
    # HAProxy sends again only what it had whole, and clients write the body after the headers.
    http-request wait-for-body time 60s
    http-request disable-l7-retry if METH_POST { path_reg /v1/(files|batches|(un)?load_lora) }
    {%- endif %}
    option forwardfor
    # Serve fails on these if they are not UTF-8, or cuts the call at a time that they name.
    http-request del-header x-request-id if { req.fhdr(x-request-id) -m reg [^!-~] }
    http-request del-header '^x-request-(timeout|disconnect)-' -m reg
    http-request del-header '^(serve.multiplexed.|x.session.id$)' -m reg
    {%- endif %}
"""

_EDITS = (
    # Each replaces the first place where Serve's template has this text.
    ("mode 666", "mode 600"),
    # By default Serve sends every URL, with its query, to whatever listens on the syslog port.
    (
        "log {{ config.log_target }} local0 info",
        "{% if config.log_target != '127.0.0.1:514' %}log {{ config.log_target }} local0 info"
        "{% endif %}",
    ),
    # As many connections as there are file descriptors for, so that idle ones crowd nobody out.
    ("    maxconn {{ config.maxconn }}\n", "    fd-hard-limit 65536\n"),
    # Once a body has been spliced, HAProxy no longer notices that its client has hung up.
    (
        "    option splice-request\n",
        f"    timeout http-request {SILENT_CLIENT_SECONDS}s\n    option http-ignore-probes\n",
    ),
    # After a reload, the old process keeps its clients' idle connections, and the old routers.
    (
        "    # Static routing based on",
        "    use_backend newest_process if { stopping }\n    # Static routing based on",
    ),
    ("\nbackend default_backend\n", _NEWEST_AND_DEFAULT_BACKENDS),
    ("    # Enable HTTP connection reuse", _ROUTER_BACKEND + "    # Enable HTTP connection reuse"),
    # A router that drains fails Serve's check, and must take calls until its successor does.
    ("{%- if hc.health_path %}", "{%- if hc.health_path and not is_ours %}"),
    # Serve's fallback proxy would hold calls, and /health, for as long as there is no router.
    (
        "{%- if backend.fallback_server %}\n    # Fallback to head",
        "{%- if backend.fallback_server and not is_ours %}\n    # Fallback to head",
    ),
)


def edited(template: str) -> str:
    for old, new in _EDITS:
        if old not in template:
            raise RuntimeError(f"this version of Ray is not supported: its template lacks {old!r}")
        template = template.replace(old, new, 1)
    return template


def unavailable_response() -> bytes:
    """What HAProxy sends while there is no router, in the form of its error files."""
    _, content = errors.describe(EngineDeadError(_UNAVAILABLE))
    body = json.dumps(content)
    head = [
        "HTTP/1.1 503 Service Unavailable",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Retry-After: 1",
    ]
    return "\r\n".join([*head, "", body]).encode()
