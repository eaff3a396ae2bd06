"""A mock of Keystone, Nova, Neutron and Glance, for responses that a proxy gives and the real services do not."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import urlsplit


class Response(NamedTuple):
    status: int
    body: Any  # bytes are sent unchanged, and anything else as JSON
    headers: frozendict[str, str] = frozendict()


PROXY_NOT_FOUND = Response(404, b"<html><body><h1>404 Not Found</h1></body></html>")


def create_server_response(uuid, host="cn1", profile="one", status="ACTIVE"):
    server = {"id": uuid, "status": status, "tenant_id": "project", "OS-EXT-STS:task_state": None}
    server["OS-EXT-SRV-ATTR:hypervisor_hostname"] = host
    server["flavor"] = {"extra_specs": {"accel:device_profile": profile} if profile else {}}
    return Response(200, {"server": server})


def create_not_found_response(uuid):
    """Nova 34's response; tests/openstack/test_not_found.py compares it with the real one."""
    return Response(404, {"itemNotFound": {"code": 404, "message": f"Instance {uuid} could not be found."}})


class MockCloud(ThreadingHTTPServer):
    """`responses` maps a path to its successive responses, of which the last is repeated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.request_counts, self.event_codes = Counter(), {}
        domain = {"id": "default", "name": "Default"}
        endpoints = {"identity": "/v3", "compute": "/nova", "network": "/neutron", "image": "/glance/v2"}
        token = {
            "expires_at": "2099-01-01T00:00:00Z",
            "methods": ["password"],
            "user": {"id": "user", "name": "user", "domain": domain},
            "project": {"id": "project", "name": "project", "domain": domain},
            "roles": [{"id": name, "name": name} for name in ("admin", "service", "member", "reader")],
            "catalog": [
                {"type": kind, "endpoints": [{"interface": "public", "region_id": "one", "url": self.url + path}]}
                for kind, path in endpoints.items()
            ],
        }
        version = {"id": "v3.14", "status": "stable", "links": [{"rel": "self", "href": f"{self.url}/v3"}]}
        self.responses = {
            "/v3": [Response(200, {"version": version})],
            "/v3/auth/tokens": [Response(200, {"token": token}, frozendict({"X-Subject-Token": "token"}))],
            "/nova/servers": [Response(200, {"servers": []})],
            "/nova/servers/detail": [Response(200, {"servers": []})],
            "/neutron/v2.0/ports": [Response(200, {"ports": []})],
            "/neutron/v2.0/agents": [Response(200, {"agents": []})],
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def pop_response(self, path, body):
        self.request_counts[path] += 1
        if path == "/nova/os-server-external-events":
            events = json.loads(body)["events"]
            results = [event | {"code": self.event_codes.get(event["server_uuid"], 200)} for event in events]
            return Response(207, {"events": results})
        responses = self.responses.get(path, [PROXY_NOT_FOUND])
        return responses.pop(0) if len(responses) > 1 else responses[0]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, headers = self.server.pop_response(urlsplit(self.path).path.rstrip("/"), request_body)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass
