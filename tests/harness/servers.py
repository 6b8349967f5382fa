"""PostgreSQL and Redis on private ports, with their default durability."""

import asyncio
import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import asyncpg
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import free_port, until


def program(name):
    """Debian and Homebrew keep PostgreSQL's programs off the PATH."""
    folders = sorted(glob.glob("/usr/lib/postgresql/*/bin") + glob.glob("/opt/homebrew/opt/postgresql*/bin"))
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(reversed(folders)))
    assert found, f"{name} is not installed; run scripts/test"
    return found


def sql(url, statement, *values):
    async def run():
        connection = await asyncpg.connect(url)
        try:
            return [dict(row) for row in await connection.fetch(statement, *values)]
        finally:
            await connection.close()

    return asyncio.run(run())


class Postgres:
    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="fullstop-postgres-"))
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run(
            "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"
        )
        self.start()

    def _run(self, name, *args, check=True):
        command = [program(name), "-D", self.folder / "data", *args]
        subprocess.run(command, user=self._user, cwd=self.folder, check=check, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -c max_connections=200"
        self._run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate", check=False)

    def url(self, name="postgres"):
        return f"postgres://postgres@127.0.0.1:{self.port}/{name}?sslmode=disable"

    def new_database(self):
        name = f"db_{uuid.uuid4().hex}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    def close(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)


class Redis:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.folder = Path(tempfile.mkdtemp(prefix="fullstop-redis-"))
        self.client = redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 1))
        self.start()

    def start(self):
        """It comes back with its last snapshot, if one was saved."""
        command = [program("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        until(self._answers)

    def _answers(self):
        try:
            return self.client.ping()
        except redis.RedisError:
            return False

    def crash(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)
