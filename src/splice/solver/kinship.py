"""Keeping a part's picks to those whose units may be in one guest, by searching one kin at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from splice.model.budget import union
from splice.model.company import Company, agreeable, clash
from splice.solver.plan import Masks, Part, Pick

_Where = dict[str, list[tuple[Company, int]]]  # by class: each company, with the positions where it applies


def picks(
    part: Part, masks: Masks, places: Sequence[int], tick: Callable[[], None], search: Callable[[Masks], Iterator[Pick]]
) -> Iterator[Pick]:
    """First the picks that use no shape with a company, then those of each kin."""
    where: _Where = {}
    for (name, company), place in zip(part.companies, places, strict=True):
        if place:
            where.setdefault(name, []).append((company, place))
    asked = [[(where[name], amount) for name, amount in need.resources if name in where] for need in part.needs]
    total = sum([amount for each in asked for _, amount in each])
    if agreeable([company for options in where.values() for company, _ in options], total):
        yield from search(masks)
        return

    def without(masks: Masks, unwanted: Callable[[Company], bool]) -> Masks:
        return [
            mask & ~union([place for options, _ in each for company, place in options if unwanted(company)])
            for mask, each in zip(masks, asked, strict=True)
        ]

    def allowed(pick: Pick) -> bool:
        tick()
        units = Counter[tuple[str, Company]]()
        for need, position in zip(part.needs, pick, strict=True):
            for name, amount in need.resources:
                units.update({(name, company): amount for company, at in where.get(name, ()) if at >> position & 1})
        return bool(units) and not clash(units)

    if all(free := without(masks, lambda _: True)):
        yield from search(free)
    for kin in {company.kin: None for options in where.values() for company, _ in options}:
        if all(case := without(masks, lambda company: company.kin != kin)):  # noqa: B023 (called at once)
            # The units that have a company wherever they go. If that is all of them, no pick needs a second look.
            sure = sum(
                amount
                for mask, each in zip(case, asked, strict=True)
                for options, amount in each
                if not mask & ~union([place for _, place in options])
            )
            if all(case := without(case, lambda company: company.most < sure)):  # noqa: B023
                yield from search(case) if sure == total else filter(allowed, search(case))
