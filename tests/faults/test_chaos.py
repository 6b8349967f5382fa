"""A short chaos run, and proof that its checks can fail."""

from tests.harness.chaos import run_chaos

# Loaded by the workers alone. It lets a second delivery of a job claim a run that is already running.
BROKEN_CLAIM = """
import fullstop.queues.rq as queue
import fullstop.store.unit_of_work as work

lock_runs, take = work.UnitOfWork.lock_runs, queue.RedisQueue.take

def lock_runs_for_any_claim(self, ids, more_columns=""):
    runs = lock_runs(self, ids, more_columns)
    for run in runs.values() if more_columns else ():
        run["status"] = "queued"
    return runs

async def take_again(self, count):
    taken = await take(self, count)
    earlier, self.earlier = getattr(self, "earlier", []), taken
    return taken + earlier

work.UnitOfWork.lock_runs, queue.RedisQueue.take = lock_runs_for_any_claim, take_again
"""


def test_the_promises_hold_through_chaos(tmp_path):
    report = run_chaos(tmp_path, runs=500, faults=5, seed=1)
    assert report["violations"] == [], report
    assert report["runs"]["succeeded"] > 250


def test_the_checks_catch_a_broken_claim(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_CLAIM)
    report = run_chaos(tmp_path, runs=100, faults=1, seed=1, worker_env={"PYTHONPATH": str(tmp_path)})
    assert "no request was sent twice" in report["violations"]
