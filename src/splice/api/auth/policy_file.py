"""Parsing and validating a policy file.

oslo.policy loads almost any text. What it cannot parse denies everyone, raises an exception at each call, or under
`not` allows everyone. So every check is validated when the file is loaded.
"""

import difflib
import logging
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
import yaml
from oslo_policy import policy

from splice.model.errors import Invalid, suggestion

log = logging.getLogger(__name__)
logging.getLogger("oslo_policy._parser").disabled = True  # it logs a traceback for a check that does not parse

_CREATOR_CHECK = "user_id:%(user_id)s"
_RULES_WITH_CREATOR = ("splice:request:", "splice:instance:", "cyborg:arq:")
_CREDENTIALS = ("user_id", "project_id", "roles", "is_admin", "service_roles")
# Upstream's files may test these. Splice does not supply them, so such a check never matches.
_ABSENT_CREDENTIALS = (
    "domain_id", "is_admin_project", "is_public_api", "project_domain_id", "service_project_domain_id",
    "service_project_id", "service_user_domain_id", "service_user_id", "system_scope", "user_domain_id",
)  # fmt: skip
_NAME = re.compile(r"[\w:./-]+", re.ASCII)
_CHECK = re.compile(r"[@!]|(\w+|'[\w.-]+'):([\w:.@/+-]+|%\(\w+\)s)")
_EXAMPLE = 'Each line gives a rule its check, as in "admin_api": "role:admin".'


def parse_rules(content: bytes, defaults: Mapping[str, str], route_rules: Collection[str]) -> policy.Rules:
    """Return `defaults` with the overrides of the file's `content`. Raise `Invalid` for one that would misbehave."""
    overrides = _parse_yaml(content)
    for name, check in overrides.items():
        _check_syntax(name, check)
    rules = policy.Rules.from_dict({**defaults, **overrides})
    referenced_names = {name for name in rules for name in _list_references(rules[name])}
    for name in overrides:
        if name not in defaults and name not in referenced_names and name != "default":
            _report_unused_rule(name, defaults)
        list(_expand_rule(rules, name))
    absent_credentials = set()
    for route_rule in route_rules:
        for name, check, is_negated in _expand_rule(rules, route_rule):
            _check_attributes(route_rule, name, check, is_negated)
            absent_credentials |= {check.kind}.intersection(_ABSENT_CREDENTIALS)
    for attribute in sorted(absent_credentials):
        log.warning("The policy file tests %s, which no caller has, so those checks never match.", attribute)
    return rules


def _parse_yaml(content: bytes) -> dict[str, Any]:
    try:
        text = content.decode("utf-8-sig")
        overrides = msgspec.convert(policy.parse_file_contents(text), dict[str, Any])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Invalid(f"This is not a policy file: {' '.join(str(error).split())}. {_EXAMPLE}") from None
    first_lines: dict[str, int] = {}
    document = yaml.compose(text, yaml.SafeLoader)
    for key, value in document.value if isinstance(document, yaml.MappingNode) else ():
        line = key.start_mark.line + 1
        if key.value in first_lines:
            raise Invalid(f"The rule {key.value} is on lines {first_lines[key.value]} and {line}. Keep one of them.")
        if not _NAME.fullmatch(key.value):
            raise Invalid(f"Line {line}: {key.value!r} is not a rule name. {_get_advice(key.value, _EXAMPLE)}")
        first_lines[key.value] = line
        # oslo.policy defines "" and [] as "@". YAML also reads an unquoted ! as empty, which `_check_syntax` refuses.
        if not value.value and (isinstance(value, yaml.SequenceNode) or getattr(value, "style", None) in ("'", '"')):
            log.warning('The check of %s is empty, which allows everyone. To deny, write "!".', key.value)
            overrides[key.value] = "@"
    return overrides


def _check_syntax(name: str, check: object) -> None:
    if not check:
        raise Invalid(f'The check of {name} is empty. Write "@" to allow everyone or "!" to deny, with the quotes.')
    try:
        typed_check = msgspec.convert(check, str | list[str | list[str]])
    except msgspec.ValidationError:
        raise Invalid(f"This is not a policy file: the check of {name} is {check!r}. {_EXAMPLE}") from None
    parsed_check = policy.Rules.from_dict({name: typed_check})[name]
    leaves = [str(leaf) for leaf, _ in _list_leaves(parsed_check)]
    # oslo.policy turns whatever it cannot parse into "!", and returns a quoted check as a plain string.
    if (
        isinstance(parsed_check, str)
        or leaves.count("!") > str(check).count("!")
        or not all(map(_CHECK.fullmatch, leaves))
    ):
        advice = _get_advice(str(check), "Join checks with and, or and not.")
        raise Invalid(f"{check!r}, the check of {name}, is not one such as role:a or rule:b. {advice}")


def _get_advice(text: str, default: str) -> str:
    if any(unicodedata.category(character) in ("Pi", "Pf") for character in text):
        return 'Replace the typographic quotes with straight ones (").'
    return default


def _report_unused_rule(name: str, defaults: Collection[str]) -> None:
    message = f"Nothing uses the rule {name}.{suggestion(name, defaults, 1)}"
    may_be_obsolete = name.startswith("cyborg:") or ":" not in name  # an older release of upstream may have had it
    if not may_be_obsolete or difflib.get_close_matches(name.lower().replace("-", "_"), defaults, cutoff=0.9):
        raise Invalid(f"{message} Correct its name or remove it.")
    log.warning("The policy file: %s", message)


def _list_leaves(check: Any, is_negated: bool = False) -> Iterator[tuple[Any, bool]]:
    """Yield each operand of `check`, and whether it is under `not`."""
    if isinstance(check, policy.NotCheck):
        yield from _list_leaves(check.rule, not is_negated)
    elif isinstance(check, policy.AndCheck | policy.OrCheck):
        for operand in check.rules:
            yield from _list_leaves(operand, is_negated)
    else:
        yield check, is_negated


def _list_references(check: Any) -> list[str]:
    return [leaf.match for leaf, _ in _list_leaves(check) if isinstance(leaf, policy.RuleCheck)]


def _expand_rule(
    rules: policy.Rules, name: str, is_negated: bool = False, ancestors: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Follow the references of the rule `name`. Yield (rule name, check, whether it is negated) for each check."""
    for leaf, is_leaf_negated in _list_leaves(rules[name], is_negated):
        if isinstance(leaf, policy.RuleCheck):
            if leaf.match not in rules:
                hint = suggestion(leaf.match, rules, 1) or " Define it, or correct the name."
                raise Invalid(f"The check of {name} has {leaf}, which is no known rule.{hint}")
            if leaf.match in (*ancestors, name):
                raise Invalid(f"The rule {leaf.match} refers to itself through {name}. Remove {leaf} there.")
            yield from _expand_rule(rules, leaf.match, is_leaf_negated, (*ancestors, name))
        elif isinstance(leaf, policy.Check):
            yield name, leaf, is_leaf_negated


def _check_attributes(route_rule: str, name: str, check: Any, is_negated: bool) -> None:
    """Refuse a `check` of the rule `name` that cannot mean what it says when `route_rule` is evaluated."""
    subject = f"The check of {name} has {check}"
    if check.kind in _ABSENT_CREDENTIALS:
        if is_negated:
            raise Invalid(f"{subject} under `not`. No caller has {check.kind}, so everyone would match. Remove it.")
    elif str(check) == _CREATOR_CHECK:
        if is_negated or not route_rule.startswith(_RULES_WITH_CREATOR):
            raise Invalid(
                f"{subject}, which {route_rule} cannot evaluate. It applies only to requests, instances and ARQs, "
                "and not under `not`. Use a role, or user_id:NAME."
            )
    elif check.match.startswith("%"):
        if str(check) != "project_id:%(project_id)s":
            raise Invalid(f"{subject}. The only substitutions are project_id:%(project_id)s and {_CREATOR_CHECK}.")
    elif check.kind not in ("role", *_CREDENTIALS):
        known = ("role", "rule", *_CREDENTIALS)
        hint = suggestion(check.kind, known, 1) or f" Use one of: {', '.join(known)}."
        raise Invalid(f"{subject}, but callers have no attribute {check.kind}.{hint}")
    elif check.kind == "is_admin" and check.match not in ("True", "False"):
        raise Invalid(f"{subject}, which never matches. Write is_admin:True or is_admin:False.")
