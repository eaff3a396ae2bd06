"""Which units one consumer may have together on one host."""

from collections.abc import Collection, Mapping

from msgspec import Struct


class Company(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a shape demands of the consumer's other units. Shapes without one neither mind nor count."""

    kin: str  # all must have the same; worded to be shown, as in "board A40, series C"
    most: int  # of all together
    why: str = ""  # the reason for `most`


def agreeable(companies: Collection[Company], count: int) -> bool:
    """Whether any `count` units of these companies may be together."""
    return len({each.kin for each in companies}) < 2 and all(each.most >= count for each in companies)


def clash(units: Mapping[tuple[str, Company], int]) -> str | None:
    """The rule that these amounts of (class, its company) break, if any."""
    total = sum(units.values())
    for name, company in units:
        first, theirs = next(iter(units))
        if company.kin != theirs.kin:
            return f"{first} ({theirs.kin}) and {name} ({company.kin}) cannot be in one guest: these must match"
        if total > company.most:
            reason = f" ({company.why})" if company.why else ""
            return f"a guest with {name} may have at most {company.most} in all, not {total}{reason}"
    return None
