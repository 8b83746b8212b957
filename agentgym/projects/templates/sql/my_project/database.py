"""Opens the shop's database, and runs SQL that cannot be trusted."""

import contextlib
import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

SCRIPT = Path(__file__).with_name("shop.sql").read_text(encoding="utf-8")

MAX_ROWS = 50
MAX_VALUE_BYTES = 10_000
MAX_PAGES = 5000  # the size to which the database may grow, in pages of 4 KB
MAX_THOUSANDS_OF_STEPS = 1000  # counted in SQLite's steps and not in seconds, so that an episode repeats exactly

# Whatever is not listed is refused. ATTACH and VACUUM could reach other files, and PRAGMA could change settings.
ALLOWED = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
    sqlite3.SQLITE_INSERT,
    sqlite3.SQLITE_UPDATE,
    sqlite3.SQLITE_DELETE,
    sqlite3.SQLITE_TRANSACTION,
}


def open_database() -> sqlite3.Connection:
    """A new copy of the shop, in memory."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    db.text_factory = lambda data: data.decode(errors="replace")  # SQL can store text that is not valid UTF-8
    db.executescript(SCRIPT)
    return db


def run_untrusted(db: sqlite3.Connection, statement: str) -> str:
    """Run one statement, commit it, and describe the result."""
    earlier_changes = db.total_changes
    with db, restricted(db):
        cursor = db.execute(statement)
        rows = cursor.fetchmany(MAX_ROWS + 1)
        cursor.close()  # a statement that has unread rows can prevent the commit

    if cursor.description is None:  # it is not a statement that gives rows
        return f"Rows changed: {db.total_changes - earlier_changes}"
    lines = [", ".join(map(str, row)) for row in rows[:MAX_ROWS]]
    if len(rows) > MAX_ROWS:
        lines.append(f"Only the first {MAX_ROWS} rows are shown.")
    return "\n".join(lines) or "No rows."


@contextlib.contextmanager
def restricted(db: sqlite3.Connection) -> Iterator[None]:
    """The limits are set for each statement, because a fork cannot copy a connection that has callbacks."""
    thousands = itertools.count(1)

    def has_run_too_long() -> bool:
        return next(thousands) > MAX_THOUSANDS_OF_STEPS

    db.execute(f"pragma max_page_count = {MAX_PAGES}")
    db.set_authorizer(authorize)
    db.set_progress_handler(has_run_too_long, 1000)  # SQLite asks after every 1000 steps
    usual_length = db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    try:
        yield
    finally:
        db.set_authorizer(None)
        db.set_progress_handler(None, 0)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual_length)


def authorize(action: int, *details: str | None) -> int:
    """SQLite asks this about each thing that a statement would do."""
    return sqlite3.SQLITE_OK if action in ALLOWED else sqlite3.SQLITE_DENY


def contents(db: sqlite3.Connection) -> dict[str, Counter[tuple[object, ...]]]:
    """The rows of every table, without regard to their order."""
    tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
    return {table: Counter(db.execute(f'select * from "{table}"')) for (table,) in tables}
