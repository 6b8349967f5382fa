release: fullstop migrate
web: fullstop api --host 0.0.0.0
worker: fullstop worker
