"""An operator's own rules."""

import pytest

from splice.api.auth.policy import ADMIN, MEMBER, Policy
from splice.devices.tokens import Caller
from splice.model.errors import Invalid
from tests.harness import until
from tests.operations.wire import scrape

RULES = {"splice:request:create": MEMBER, "splice:host:update": ADMIN, "placement:traits:list": ADMIN}
CREATE = '"splice:request:create": '


def test_an_operators_policy_file_applies_and_is_followed(server, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text('\ufeff# ours\r\n"placement:traits:list": "role:reader"\r\n')
    reader = server.admin.create_token("eye", ["reader"]).secret
    server.stop()
    server.arguments += ["--policy", str(policy)]
    server.start()
    assert server.http("GET", "/placement/traits", token=reader).status == 200
    policy.write_text('{"placement:traits:list": "!"}')
    until(lambda: server.http("GET", "/placement/traits").status == 403)

    policy.write_text('"placement:traits:list": \u201crole:admin\u201d')
    until(lambda: scrape(server)[("splice_policy_file_invalid",)])
    assert server.http("GET", "/placement/traits").status == 403
    assert server.log.read_text().count("typographic quotes") == 1
    policy.write_text("")
    until(lambda: "is empty" in server.log.read_text())
    assert server.http("GET", "/placement/traits").status == 403
    policy.write_text("{}")
    until(lambda: not scrape(server)[("splice_policy_file_invalid",)])
    assert server.http("GET", "/placement/traits").status == 200


def load_policy(directory, text):
    (directory / "policy.yaml").write_text(text)
    return Policy(RULES.items(), directory / "policy.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CREATE + "\u201crole:admin\u201d", "typographic quotes"),
        (CREATE + "role:admin\u2019", "typographic quotes"),
        ("\u201csplice:request:create\u201d: role:admin", "Line 1: .* typographic quotes"),
        ('"splice:request:\u200bcreate": "!"', "not a rule name"),
        (CREATE + "!", "is empty"),
        (CREATE + "{}", "is empty"),
        (CREATE, "is empty"),
        (CREATE + '"!"\n' + CREATE + '"@"', "lines 1 and 2"),
        (CREATE + "\"'role:admin'\"", "is not one such as"),
        (CREATE + '"role:admin, role:manager"', "is not one such as"),
        (CREATE + '"role: admin"', "is not one such as"),
        (CREATE + '[["role:admin or role:manager"]]', "is not one such as"),
        (CREATE + '"project_id:%(project_id)"', "is not one such as"),
        (CREATE + '"project_id:%(project)s"', "only substitutions"),
        (CREATE + '"not roel:reader"', "no attribute roel. Did you mean role"),
        (CREATE + '"is_admin:true"', "Write is_admin:True"),
        (CREATE + '"not system_scope:all"', "everyone would match"),
        (CREATE + '"not rule:admin_ap"', "no known rule. Did you mean admin_api"),
        (CREATE + '"not rule:splice:request:create"', "refers to itself"),
        (CREATE + '"not user_id:%(user_id)s"', "cannot evaluate"),
        ('"splice:host:update": "rule:admin_or_user"', "splice:host:update cannot evaluate"),
        ('"Splice:request:create": "!"', "Did you mean splice:request:create"),
        ('"placement:trait:list": "!"', "Did you mean placement:traits:list"),
        ('"admin-api": "!"', "Did you mean admin_api"),
    ],
)
def test_a_rule_that_would_not_do_what_it_says_is_refused(tmp_path, text, message):
    with pytest.raises(Invalid, match=message):
        load_policy(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        CREATE + '"(role:operator AND project_id:%(project_id)s) or (role:admin and system_scope:all)"',
        CREATE + '[["role:operator", "project_id:%(project_id)s"], "is_admin:True"]',
        CREATE + '"rule:operators"\n"operators": "role:operator and not role:reader"',
        CREATE + '"user_id:ann@example.org"\n"cyborg:fpga:update": "rule:deny"\n"public_api": "is_public_api:True"',
    ],
)
def test_the_forms_that_upstream_files_use_are_applied(tmp_path, text):
    policy = load_policy(tmp_path, text)
    assert policy.allows("splice:request:create", Caller("ann@example.org", "p", ("operator",)), "p")
    assert not policy.allows("splice:request:create", Caller("bob", "p", ("member", "reader")), "p")


@pytest.mark.parametrize("check", ['""', "''", "[]"])
def test_an_explicitly_empty_check_allows_everyone_as_upstream(tmp_path, check):
    assert load_policy(tmp_path, CREATE + check).allows("splice:request:create", Caller("bob", "p", ("reader",)), "p")
