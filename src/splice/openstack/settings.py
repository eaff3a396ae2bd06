"""The server's configuration tables for the services that it calls. Names are keystoneauth's where it has one."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Url = Annotated[str, Meta(pattern=r"^https?://[!-~]+\Z")]


class Keystone(Struct, forbid_unknown_fields=True, frozen=True):
    """Splice's own login, with which it checks tokens and calls the other services."""

    auth_url: Url
    username: str | None = None
    password: str | None = None
    project_name: str = "service"
    user_domain_name: str = "Default"
    project_domain_name: str = "Default"
    application_credential_id: str | None = None
    application_credential_secret: str | None = None
    region_name: str | None = None
    interface: str | tuple[str, ...] = ("internal", "public")
    cafile: str | None = None
    timeout: Seconds = 30
    www_authenticate_uri: Url | None = None
    service_token_roles: tuple[str, ...] = ("service",)
    token_cache_time: Annotated[float, Meta(ge=0)] = 300

    def __post_init__(self) -> None:
        password = self.username and self.password
        if not (password or (self.application_credential_id and self.application_credential_secret)):
            raise ValueError(
                "Give `username` and `password`, or `application_credential_id` and `application_credential_secret`"
            )


class Endpoint(Struct, forbid_unknown_fields=True, frozen=True):
    endpoint_override: Url | None = None  # in place of the catalog's


class Nova(Endpoint, frozen=True):
    sweep_interval: Seconds = 300
    confirmation_delay: Seconds = 60  # minimum between two sweeps; a shorter sweep_interval overrides it
    unshelve_wait: Seconds = 50  # under the minute after which proxies commonly give up


class Placement(Endpoint, frozen=True):
    repair_interval: Seconds = 60
