"""Hosts as lists of cards, and the closest set of devices found by trying every one."""

import json
from itertools import combinations
from uuid import uuid4


def card(address, node, bridges=(), nvlinks=(), kind="gpu"):
    ids = {"gpu": "10de:2330", "nic": "15b3:1021"}[kind]
    return {"address": address, "id": ids, "kind": kind, "numa_node": node, "bridges": bridges, "nvlinks": nvlinks}


def write(path, cards, selectors=""):
    tables = ["[[card]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in each.items()) for each in cards]
    ids = sorted({each["id"] for each in cards})
    path.write_text("".join(tables) + selectors + f"[[device]]\nid = {json.dumps(ids)}\n")
    return path


def distance(one, other):
    """NVLink first, and then the way over PCIe: one switch, several, one node's root complex, or across nodes."""
    linked = other["address"] in one["nvlinks"] or ("nvswitch" in one["nvlinks"] and "nvswitch" in other["nvlinks"])
    ours, theirs = one["bridges"], other["bridges"]
    if min(len(ours), len(theirs)) > 2 and ours[0] == theirs[0]:
        return not linked, int(ours[:-1] != theirs[:-1])
    return not linked, 2 + (one["numa_node"] != other["numa_node"])


def badness(gpus, nic, free):
    """Its worst links first, then the way to the NIC, then the best links that are left for later requests."""
    rest = [each for each in free if each not in gpus]
    return (
        sorted((distance(*pair) for pair in combinations(gpus, 2)), reverse=True),
        sorted([*(near := [distance(gpu, nic) for gpu in gpus]), min(near)], reverse=True) if nic else [],
        sorted(distance(*pair) for pair in combinations(rest, 2)),
    )


def check_against_every_set(server, host, cards, rng, rounds):
    """Take some cards at random, and compare the first candidate for each size of request with all that there are."""
    by_provider = {server.admin.device(f"{host}_{each['address']}").providers[0]: each for each in cards}
    compared = 0
    for number in range(rounds):
        chance, consumer = number and rng.uniform(0.1, 0.6), f"/placement/allocations/{uuid4()}"
        taken = {uuid: each for uuid, each in by_provider.items() if rng.random() < chance}
        classes = {"gpu": "PGPU", "nic": "CUSTOM_NIC"}
        body = {"project_id": "p", "user_id": "u", "consumer_generation": None, "consumer_type": "INSTANCE"}
        body["allocations"] = {uuid: {"resources": {classes[each["kind"]]: 1}} for uuid, each in taken.items()}
        assert server.http("PUT", consumer, body).status == 204
        gpus, nics = (
            [each for u, each in by_provider.items() if u not in taken and each["kind"] == k] for k in classes
        )
        for count in range(1, len(gpus) + 1):
            with_nic = bool(nics) and number % 2
            query = (
                "".join(f"&resources{n}=PGPU:1" for n in range(1, count + 1)) + "&resources_n=CUSTOM_NIC:1" * with_nic
            )
            answer = server.http("GET", f"/placement/allocation_candidates?limit=1&group_policy=none{query}")
            chosen = [by_provider[uuid] for uuid in answer.body["allocation_requests"][0]["allocations"]]
            nic = next((each for each in chosen if each["kind"] == "nic"), None)
            found = badness([each for each in chosen if each is not nic], nic, gpus)
            sets = {
                each: badness([gpus[n] for n in each], None, [])[0] for each in combinations(range(len(gpus)), count)
            }
            least = min(sets.values())
            tied = [[gpus[n] for n in each] for each, links in sets.items() if links == least]
            assert found == min(badness(each, n, gpus) for each in tied for n in (nics if with_nic else [None])), chosen
            compared += 1
        server.http("DELETE", consumer)
    return compared
