"""Plain FastAPI + SQLModel routes that admit a run and show its status, both as `def` and as `async def`."""

import os
import time
from importlib import import_module

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlmodel import Session, select
from sqlmodel.ext.asyncio.session import AsyncSession

from . import job, on_rq

app = FastAPI()
peer = import_module(f".on_{os.environ.get('PEER', 'rq')}", __package__)


class Body(BaseModel):
    key: str
    inputs: dict


def _latest(session, rule_id, key):
    if session.get(job.Rule, rule_id) is None:
        raise HTTPException(404)
    query = select(job.Run).where(job.Run.rule_id == rule_id, job.Run.key == key).order_by(job.Run.id.desc())
    return session.exec(query.limit(1)).first()


def _admit(session, rule_id, body):
    if (run := _latest(session, rule_id, body.key)) and run.generating_at:
        return run, False
    session.add(run := job.Run(rule_id=rule_id, key=body.key, inputs=body.inputs, generating_at=time.time()))
    session.commit()
    return run, True


@app.post("/async/rules/{rule_id}/generate", status_code=202)
async def generate_async(rule_id: str, body: Body) -> job.Run:
    async with AsyncSession(job.async_engine(), expire_on_commit=False) as session:
        run, created = await session.run_sync(_admit, rule_id, body)
    if created:
        await peer.enqueue(run.id)
    return run


@app.get("/async/rules/{rule_id}/status")
async def status_async(rule_id: str, key: str) -> job.Run | None:
    async with AsyncSession(job.async_engine()) as session:
        return await session.run_sync(_latest, rule_id, key)


@app.post("/sync/rules/{rule_id}/generate", status_code=202)
def generate(rule_id: str, body: Body) -> job.Run:
    with Session(job.engine(), expire_on_commit=False) as session:
        run, created = _admit(session, rule_id, body)
    if created:
        on_rq.put(run.id)
    return run


@app.get("/sync/rules/{rule_id}/status")
def status(rule_id: str, key: str) -> job.Run | None:
    with Session(job.engine()) as session:
        return _latest(session, rule_id, key)
