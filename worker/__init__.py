"""The worker: it takes jobs, makes their calls and records what came of them."""


def generate(rule_id: str, key: str | None = None) -> None:
    """The job as RQ knows it. A stock `rq worker --serializer json fullstop` runs it, one at a time."""
    import rq
    import uvloop

    from fullstop.common.environment import export_dotenv
    from fullstop.queues import job_id
    from fullstop.runtime import once
    from fullstop.settings import load_settings

    from .loop import work_one

    export_dotenv()
    job = rq.get_current_job()
    is_probe = job is not None and job.id.startswith(job_id(rule_id, key, probe=True))
    uvloop.run(once(load_settings(), lambda runtime: work_one(runtime, job_id(rule_id, key, is_probe))))
