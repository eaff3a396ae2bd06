"""Hiding host names from callers whom policy does not allow to list the hosts.

Such a caller sees only the names that its request contains, and those of hosts on which its project holds something.
This runs where errors and explanations leave the API, so the code that writes them need not know the caller.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from splice.devices.state import short
from splice.explanation import Explanation
from splice.model.errors import SpliceError

if TYPE_CHECKING:
    from splice.api.routing import Call

_RULES_THAT_LIST_HOSTS = (
    "splice:host:read",
    "splice:device:read",
    "cyborg:device:get_all",
    "placement:resource_providers:list",
)
_WORD = re.compile(r"\w(?:[\w.-]{0,253}\w)?", re.ASCII)


def redact_error(call: Call, error: SpliceError) -> SpliceError:
    """Return `error` as the caller may see it."""
    if _may_list_hosts(call):
        return error
    redactor, original_message = _Redactor(call), str(error)
    explanation = error.explanation and redactor.redact_explanation(error.explanation)
    message = redactor.redact_text(error.public_message or original_message)
    if message == original_message and explanation == error.explanation:
        return error
    redacted_error = SpliceError(message, error.code, explanation)
    redacted_error.status = error.status
    return redacted_error


def redact_explanation(call: Call, explanation: Explanation) -> Explanation:
    return explanation if _may_list_hosts(call) else _Redactor(call).redact_explanation(explanation)


def _may_list_hosts(call: Call) -> bool:
    caller, policy = call.caller, call.services.policy
    is_allowed = (policy.allows(rule, caller, caller.project) for rule in _RULES_THAT_LIST_HOSTS)
    return bool(caller.service or caller.host) or any(is_allowed)


class _Redactor:
    """Replaces each hidden name with a placeholder that is the same throughout one response."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._replacements: dict[str, str] = {}  # by host name; a name that the caller may see maps to itself
        self._hidden_count = 0

    def redact_explanation(self, explanation: Explanation) -> Explanation:
        name, text = self._redact_name, self.redact_text
        # The names come first: that of a provider may have characters which `redact_text` would not take as a word.
        example = explanation.example and name(explanation.example)
        falls = tuple(replace(fall, nearest=name(fall.nearest), reason=text(fall.reason)) for fall in explanation.falls)
        misses = tuple(replace(miss, host=name(miss.host), reason=text(miss.reason)) for miss in explanation.misses)
        fixes = tuple(
            replace(
                fix, host=fix.host and name(fix.host), change=text(fix.change), commands=(*map(text, fix.commands),)
            )
            for fix in explanation.fixes
        )
        return replace(
            explanation, example=example, falls=falls, misses=misses, fixes=fixes,
            notes=tuple(map(text, explanation.notes)), text=text(explanation.text),
        )  # fmt: skip

    def redact_text(self, text: str) -> str:
        for name in self._find_host_names(text):
            self._redact_name(name)
        if not self._hidden_count:
            return text
        names = sorted(self._replacements, key=len, reverse=True)
        return _compile_names(names).sub(lambda match: self._replacements[match[0]], text)

    def _find_host_names(self, text: str) -> Iterator[str]:
        """A device or a provider is named HOST_SUFFIX, and a host's own name may have underscores."""
        for word in dict.fromkeys(_WORD.findall(text)):
            prefixes = (word[: match.start()] for match in re.finditer("_", word))
            yield from (name for name in (word, *prefixes) if self._list_roots(name))

    def _list_roots(self, name: str) -> list[str]:
        """Return the root provider of each host or tree that is named `name`; for a host without one, its uuid."""
        state = self._call.state
        roots = [host.root or host.uuid for host in state.hosts_like(short(name)) if host.name == name]
        provider = state.provider_named(name)
        return [*roots, provider.uuid] if provider and not provider.parent else roots

    def _redact_name(self, name: str) -> str:
        if name not in self._replacements:
            is_hidden = not (self._is_in_request(name) or self._is_used_by_caller(name))
            self._hidden_count += is_hidden
            self._replacements[name] = f"<host {self._hidden_count}>" if is_hidden else name
        return self._replacements[name]

    def _is_in_request(self, name: str) -> bool:
        request = self._call.request
        request_text = f"{request.path} {request.params} {self._call.body.decode(errors='replace')}"
        return name in request_text and bool(_compile_names([name]).search(request_text))

    def _is_used_by_caller(self, name: str) -> bool:
        state = self._call.state
        providers = (provider for root in self._list_roots(name) for provider in state.tree(root))
        consumers = (consumer for provider in providers for consumer in state.consumers_on(provider.uuid))
        return any(consumer.project == self._call.caller.project for consumer in consumers)


def _compile_names(names: list[str]) -> re.Pattern[str]:
    """Match each of `names` as a whole word, or before the suffix of a device's name."""
    return re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, names))})(?![a-zA-Z0-9-]|\.\w)")
