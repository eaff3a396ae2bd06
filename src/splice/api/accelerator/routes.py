"""The route table, microversions and the form of errors."""

import re

from splice.api.accelerator import arqs, hardware, profiles, ranking
from splice.api.accelerator.forms import base, links
from splice.api.auth.policy import ADMIN, MANAGER, MEMBER_OR_SERVICE, READER
from splice.api.routing import Api, Call, Refusal, Route, encode
from splice.model.errors import SpliceError

LATEST = 3
_ARQS, _PROFILES = "/v2/accelerator_requests", "/v2/device_profiles"
_READER_OR_SERVICE = f"{READER} or rule:service_api"  # Nova's periodic work runs with its own token alone


def _version(call: Call, name: str) -> dict[str, object]:
    versions = {"min_version": "2.0", "max_version": f"2.{LATEST}"}
    return {"id": name, "status": "CURRENT", **versions, "links": links(base(call))}


async def get_versions(call: Call) -> object:
    version = _version(call, "v2")
    return {"name": "Splice", "description": "Accelerator API", "versions": [version], "default_version": version}


async def get_version(call: Call) -> object:
    return _version(call, "v2.0")


class AcceleratorApi(Api):
    routes = (
        Route("GET", "/", get_versions, None),
        Route("GET", "/v2", get_version, None),
        Route("GET", _PROFILES, profiles.list_profiles, ("cyborg:device_profile:get_all", _READER_OR_SERVICE)),
        Route("POST", _PROFILES, profiles.create_profile, ("cyborg:device_profile:create", ADMIN), 201),
        Route("DELETE", _PROFILES, profiles.delete_profiles, ("cyborg:device_profile:delete", ADMIN), 204),
        Route("GET", _PROFILES + "/{name}", profiles.get_profile, ("cyborg:device_profile:get_one", READER)),
        Route("DELETE", _PROFILES + "/{name}", profiles.delete_profiles, ("cyborg:device_profile:delete", ADMIN), 204),
        Route("GET", _ARQS, arqs.list_arqs, ("cyborg:arq:get_all", _READER_OR_SERVICE)),
        Route("POST", _ARQS, arqs.create_arqs, ("cyborg:arq:create", MEMBER_OR_SERVICE), 201),
        Route("PATCH", _ARQS, arqs.patch_arqs, ("cyborg:arq:update", MEMBER_OR_SERVICE), 202),
        Route("DELETE", _ARQS, arqs.delete_arqs, ("cyborg:arq:delete", MEMBER_OR_SERVICE), 204),
        Route("GET", _ARQS + "/{uuid}", arqs.get_arq, ("cyborg:arq:get_one", READER)),
        Route("PATCH", _ARQS + "/{uuid}", arqs.patch_arqs, ("cyborg:arq:update", MEMBER_OR_SERVICE), 202),
        Route("DELETE", _ARQS + "/{uuid}", arqs.delete_arqs, ("cyborg:arq:delete", MEMBER_OR_SERVICE), 204),
        Route("GET", "/v2/servers/{name}", arqs.find_guest, ("cyborg:arq:update", MEMBER_OR_SERVICE)),
        Route("GET", "/v2/devices", hardware.list_devices, ("cyborg:device:get_all", MANAGER)),
        Route("GET", "/v2/devices/{uuid}", hardware.get_device, ("cyborg:device:get_one", MANAGER)),
        Route("POST", "/v2/devices/{uuid}/disable", hardware.disable_device, ("cyborg:device:disable", ADMIN), 204),
        Route("POST", "/v2/devices/{uuid}/enable", hardware.enable_device, ("cyborg:device:enable", ADMIN), 204),
        Route("GET", "/v2/deployables", hardware.list_deployables, ("cyborg:deployable:get_all", MANAGER)),
        Route("GET", "/v2/deployables/{uuid}", hardware.get_deployable, ("cyborg:deployable:get_one", MANAGER)),
        Route(
            "PATCH", "/v2/deployables/{uuid}/program", hardware.program_deployable, ("cyborg:deployable:program", ADMIN)
        ),
        Route("GET", "/v2/attributes", hardware.list_attributes, ("cyborg:attribute:get_all", MANAGER)),
        Route("POST", "/v2/attributes", hardware.create_attribute, ("cyborg:attribute:create", ADMIN), 201),
        Route("GET", "/v2/attributes/{uuid}", hardware.get_attribute, ("cyborg:attribute:get_one", MANAGER)),
        Route("DELETE", "/v2/attributes/{uuid}", hardware.delete_attribute, ("cyborg:attribute:delete", ADMIN), 204),
        *ranking.ROUTES,
    )

    def negotiate(self, call: Call) -> None:
        response = call.response
        response.set_header("OpenStack-API-Minimum-Version", "2.0")
        response.set_header("OpenStack-API-Maximum-Version", f"2.{LATEST}")
        response.set_header("Vary", "OpenStack-API-Version")
        header = call.request.get_header("OpenStack-API-Version", default="")
        ours = re.search(r"(?:^|,)\s*(?:accelerator\s+)?([^\s,]+)\s*(?:,|$)", header.lower())  # named, or bare
        asked = ours[1].replace("latest", f"2.{LATEST}") if ours else "2.0"
        if not re.fullmatch(rf"2\.[0-{LATEST}]", asked):
            raise Refusal(406, f"Version {asked} is not supported. Ask for one from 2.0 to 2.{LATEST}.")
        call.version = int(asked[2:])
        response.set_header("OpenStack-API-Version", f"accelerator {asked}")

    def refuse(self, call: Call, error: SpliceError) -> object:
        fault = {
            "faultcode": "Client" if error.status < 500 else "Server",
            "faultstring": str(error),
            "debuginfo": None,
        }
        return {"error_message": encode(fault).decode()}
