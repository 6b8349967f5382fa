"""What the processes keep for one another."""

from fullstop.store.tables.base import Number, Row, String, StringKey


class Worker(Row):
    """One lease covers all of a worker's runs, so renewing it waits on no row that a job writes."""

    id: StringKey
    concurrency: Number
    lease_until: Number
    trouble: String = ""  # Why it cannot store, if it cannot.


class Workers(Worker, table=True):
    pass


class Secret(Row):
    """A value that every process must share."""

    id: StringKey
    value: String


class Secrets(Secret, table=True):
    pass
