"""The kinds of room, what stands in them, and where things are usually kept."""

from typing import NamedTuple

LAMP = "desklamp"
LAMP_STANDS = ("desk", "dresser", "shelf", "sidetable")
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
CLOSABLE = frozenset({"cabinet", "drawer", "fridge", "microwave", "safe"})


class Thing(NamedTuple):
    homes: tuple[str, ...]
    """The kinds of receptacle that it may start in."""
    treatments: tuple[str, ...]


class RoomKind(NamedTuple):
    receptacles: dict[str, int]
    """The most there can be of each kind."""
    things: tuple[str, ...]
    task_types: tuple[str, ...]


def _group(kinds: str, homes: str, treatments: str = "") -> dict[str, Thing]:
    return dict.fromkeys(kinds.split(), Thing(tuple(homes.split()), tuple(treatments.split())))


_KITCHEN = (
    _group("apple egg potato tomato", "countertop diningtable fridge garbagecan microwave sinkbasin", "clean heat cool")
    | _group("bread", "countertop diningtable fridge microwave", "heat cool")
    | _group("lettuce", "countertop diningtable fridge sinkbasin", "clean cool")
    | _group("bowl cup plate", "cabinet countertop diningtable fridge microwave shelf sinkbasin", "clean heat cool")
    | _group("mug", "cabinet coffeemachine countertop diningtable microwave shelf sinkbasin", "clean heat cool")
    | _group("kettle pan pot", "cabinet countertop diningtable sinkbasin stoveburner", "clean cool")
    | _group("fork knife ladle spatula spoon", "countertop diningtable drawer sinkbasin", "clean")
    | _group("peppershaker saltshaker", "cabinet countertop diningtable drawer shelf")
    | _group("winebottle", "cabinet countertop diningtable fridge garbagecan shelf", "cool")
)
_BATHROOM = (
    _group("cloth soapbar sponge", "bathtubbasin cabinet cart countertop drawer shelf sinkbasin toilet", "clean")
    | _group("candle soapbottle spraybottle toiletpaper", "cabinet cart countertop drawer garbagecan shelf toilet")
    | _group("handtowel towel", "bathtubbasin cabinet cart shelf towelholder")
)
_BELONGINGS = (
    _group("book laptop newspaper", "armchair bed coffeetable desk dresser sidetable sofa")
    | _group("cellphone creditcard keychain", "armchair bed coffeetable desk drawer dresser safe sidetable sofa")
    | _group("cd pen pencil watch", "coffeetable desk drawer dresser garbagecan safe shelf sidetable")
    | _group("alarmclock statue tissuebox vase", "cabinet coffeetable desk dresser shelf sidetable")
    | _group("pillow", "armchair bed sofa")
)

# Only the fuller rooms have these.
_MORE_IN_A_KITCHEN = (
    _group("butterknife", "countertop diningtable drawer sinkbasin", "clean")
    | _group("dishsponge", "cabinet countertop diningtable drawer sinkbasin", "clean")
    | _group("glassbottle papertowelroll", "cabinet countertop diningtable garbagecan shelf")
    | _group("houseplant", "countertop diningtable shelf sidetable")
)
_MORE_IN_A_BATHROOM = _group("plunger scrubbrush", "cabinet cart countertop toilet")
_MORE_BELONGINGS = (
    _group("box remotecontrol", "armchair coffeetable diningtable dresser ottoman sidetable sofa tvstand")
    | _group("baseballbat basketball teddybear tennisracket", "armchair bed desk dresser sofa")
    | _group("television wateringcan", "coffeetable dresser shelf sidetable tvstand")
)
THINGS = _KITCHEN | _BATHROOM | _BELONGINGS | _MORE_IN_A_KITCHEN | _MORE_IN_A_BATHROOM | _MORE_BELONGINGS


def _room(task_types: str, things: dict[str, Thing], single: str, **several: int) -> RoomKind:
    return RoomKind(dict.fromkeys(single.split(), 1) | several, tuple(things), tuple(task_types.split()))


ROOM_KINDS = (
    _room(
        "pick clean heat cool pick2",
        _KITCHEN,
        "coffeemachine diningtable fridge garbagecan microwave sinkbasin",
        cabinet=12,
        countertop=3,
        drawer=8,
        shelf=3,
        stoveburner=4,
    ),
    _room(
        "pick clean pick2",
        _BATHROOM,
        "bathtubbasin cart garbagecan sinkbasin toilet",
        cabinet=6,
        countertop=2,
        drawer=6,
        shelf=4,
        towelholder=3,
    ),
    _room("pick look pick2", _BELONGINGS, "bed dresser garbagecan safe", desk=2, drawer=10, shelf=8, sidetable=2),
    _room(
        "pick look pick2",
        _BELONGINGS,
        "coffeetable dresser garbagecan sofa",
        armchair=2,
        cabinet=5,
        drawer=6,
        shelf=8,
        sidetable=3,
    ),
)


def _some(kinds: str) -> dict[str, Thing]:
    return {kind: THINGS[kind] for kind in kinds.split()}


FULL_ROOM_KINDS = (
    _room(
        "pick clean heat cool pick2",
        _KITCHEN | _MORE_IN_A_KITCHEN | _some("soapbottle spraybottle pencil vase"),
        "coffeemachine fridge garbagecan microwave sidetable sinkbasin toaster",
        cabinet=16,
        countertop=3,
        diningtable=2,
        drawer=10,
        shelf=3,
        stoveburner=4,
    ),
    _room(
        "pick clean pick2",
        _BATHROOM | _MORE_IN_A_BATHROOM | _some("dishsponge tissuebox"),
        "bathtubbasin cart countertop dresser garbagecan toilet toiletpaperhanger",
        cabinet=5,
        drawer=6,
        handtowelholder=2,
        shelf=3,
        sinkbasin=2,
        towelholder=2,
    ),
    _room(
        "pick look pick2",
        _BELONGINGS | _MORE_BELONGINGS | _some("bowl cloth mug"),
        "armchair bed dresser garbagecan laundryhamper safe",
        cabinet=4,
        desk=2,
        drawer=12,
        shelf=12,
        sidetable=2,
    ),
    _room(
        "pick look pick2",
        _BELONGINGS | _MORE_BELONGINGS | _some("candle houseplant plate"),
        "diningtable dresser garbagecan ottoman sofa tvstand",
        armchair=2,
        cabinet=6,
        coffeetable=2,
        drawer=8,
        shelf=12,
        sidetable=4,
    ),
)
"""The kinds of room that untidy ones are drawn from."""
