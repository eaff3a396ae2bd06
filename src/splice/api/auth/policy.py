"""Policy rules, under upstream's names, which an operator's policy.yaml may override."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace
from oslo_config import cfg
from oslo_policy import policy

from splice.api.auth.policy_file import parse_rules
from splice.devices.tokens import Caller
from splice.model.errors import Forbidden, Invalid

log = logging.getLogger(__name__)

Rule = tuple[str, str]  # a name and its default check

ADMIN = "rule:admin_api"
SERVICE = "rule:service_api"
ADMIN_OR_SERVICE = "rule:admin_or_service_api"
READER = "rule:project_reader_or_admin"
MEMBER = "rule:project_member_or_admin"
MEMBER_OR_SERVICE = "rule:project_member_or_service"
MANAGER = "rule:project_manager_or_admin"
REQUESTER = "splice:requester"  # who may take devices directly; the default depends on whether Nova is in charge

_BASE = {
    "admin_api": "role:admin",
    "service_api": "role:service",
    "admin_or_service_api": "role:admin or role:service",
    "project_admin_api": "role:admin and project_id:%(project_id)s",
    "project_manager_api": "role:manager and project_id:%(project_id)s",
    "project_member_api": "role:member and project_id:%(project_id)s",
    "project_reader_api": "role:reader and project_id:%(project_id)s",
    "project_manager_or_admin": "rule:project_manager_api or rule:admin_api",
    "project_member_or_admin": "rule:project_member_api or rule:admin_api",
    "project_member_or_service": "rule:project_member_api or rule:service_api or rule:admin_api",
    "project_reader_or_admin": "rule:project_reader_api or rule:admin_api",
    "admin_or_project_reader_or_service_api": "role:admin or rule:project_reader_api or role:service",
    # Older policy files refer to these.
    "admin_or_owner": "is_admin:True or project_id:%(project_id)s",
    "admin_or_user": "is_admin:True or user_id:%(user_id)s",
    "is_admin": "rule:admin_api",
    "allow": "@",
    "deny": "!",
}
_OTHER = "\0"  # a project or user that is not the caller's


class Policy:
    """Whatever no rule allows is denied."""

    def __init__(self, rules: Iterable[Rule], file: Path | None) -> None:
        self._route_rules, self._file = dict(rules), file
        self.reload_error: str | None = None  # why the file's present content is not in effect
        self._load(self._read())

    def allows(self, rule: str, caller: Caller, project: str | None) -> bool:
        return self._get_scoped_caller(rule, caller, project) is not None

    def check(self, rule: str, caller: Caller, project: str | None) -> Caller:
        """Raise `Forbidden`, or return `caller` restricted to the objects for which `rule` allows it."""
        if scoped_caller := self._get_scoped_caller(rule, caller, project):
            return scoped_caller
        need = self._enforcer.rules[rule] if caller.project else "a token that is scoped to a project"
        raise Forbidden(f"Policy does not allow {rule} to be performed. It needs {self._spelt_out(str(need))}.")

    def reload(self) -> None:
        """Follow an edit of the file, as upstream does. A broken edit leaves the rules as they were."""
        try:
            if (content := self._read()) != self._content:
                if not content:  # as an interrupted write leaves it
                    raise Invalid(f"{self._file} is empty. To return to the default rules, write {{}} into it.")
                self._load(content)
            self.reload_error = None
        except Invalid as error:
            if str(error) != self.reload_error:
                log.error("%s The rules stay as they were.", error)
            self.reload_error = str(error)

    def _spelt_out(self, check: str) -> str:
        return str(self._enforcer.rules.get(check.removeprefix("rule:"), check))

    def _read(self) -> bytes:
        try:
            return self._file.read_bytes() if self._file else b""
        except OSError as error:
            raise Invalid(f"Cannot read the policy file {self._file}: {error.strerror}.") from None

    def _load(self, content: bytes) -> None:
        names = [name for name in self._route_rules if name != REQUESTER]
        try:
            rules = parse_rules(content, _BASE | self._route_rules, names)
        except Invalid as error:
            raise Invalid(f"{self._file}: {error}") from None
        settings = cfg.ConfigOpts()
        settings([], default_config_files=[], default_config_dirs=[])
        self._content, self._enforcer = content, policy.Enforcer(settings, use_conf=False)
        self._enforcer.set_rules(rules)
        self._get_scoped_caller = lru_cache(16384)(self._evaluate)  # one evaluation costs as much as a whole request

    def _evaluate(self, rule: str, caller: Caller, project: str | None) -> Caller | None:
        """The object is not known yet, so `rule` is evaluated for the caller's own objects, and then for others'."""
        credentials = {
            "user_id": caller.user,
            "project_id": caller.project,
            "roles": list(caller.roles),
            "is_admin": caller.admin,
            "service_roles": ["service"] * caller.service,
        }

        def allows_target(project_id: str | None, user_id: str) -> bool:
            return bool(self._enforcer.enforce(rule, {"project_id": project_id, "user_id": user_id}, credentials))

        if caller.project is None or not allows_target(project, caller.user):
            return None
        return replace(
            caller,
            creator_rule=None if allows_target(project, _OTHER) else rule,
            is_limited_to_project=caller.admin and not allows_target(_OTHER, _OTHER),
        )
