"""OpenStack Swift with its S3 API, as one process: `/usr/bin/python3 s3_server.py FOLDER PORT KEY SECRET`.

It runs on the system's Python, where Debian's python3-swift is. Swift checks each request's signature.
"""

import sys
from array import array
from pathlib import Path

import eventlet
import eventlet.wsgi
from swift.common import utils

eventlet.monkey_patch(all=False, socket=True, select=True, thread=True)
utils.HASH_PATH_SUFFIX = b"tests"

from swift.account.server import AccountController  # noqa: E402
from swift.common import ring  # noqa: E402
from swift.common.wsgi import SwiftHttpProtocol, loadapp  # noqa: E402
from swift.container.server import ContainerController  # noqa: E402
from swift.obj.server import ObjectController  # noqa: E402

PROXY = """
[DEFAULT]
swift_dir = {folder}
[pipeline:main]
pipeline = catch_errors cache s3api tempauth proxy-server
[app:proxy-server]
use = egg:swift#proxy
account_autocreate = true
[filter:catch_errors]
use = egg:swift#catch_errors
[filter:cache]
paste.filter_factory = __main__:no_cache
[filter:s3api]
use = egg:swift#s3api
allow_multipart_uploads = false
[filter:tempauth]
use = egg:swift#tempauth
user_{user} = {secret} .admin
"""


class NoCache:
    """In place of memcached, which Swift would look for on its default port."""

    def get(self, *_, **__):
        return None

    set = delete = get


def no_cache(_, **__):
    return lambda app: lambda environ, start: app(environ | {"swift.cache": NoCache()}, start)


def serve(listener, app):
    return eventlet.spawn(eventlet.wsgi.server, listener, app, protocol=SwiftHttpProtocol, log_output=False)


def main(folder, port, key, secret):
    (folder / "disk").mkdir(exist_ok=True)
    settings = {"devices": str(folder), "swift_dir": str(folder), "mount_check": "false"}
    servers = {"account": AccountController, "container": ContainerController, "object": ObjectController}
    for name, controller in servers.items():
        listener = eventlet.listen(("127.0.0.1", 0))
        device = {"id": 0, "zone": 0, "device": "disk", "ip": "127.0.0.1", "port": listener.getsockname()[1]}
        ring.RingData([array("H", [0, 0])], [device], 31).save(str(folder / f"{name}.ring.gz"))
        serve(listener, controller(settings))
    (folder / "proxy.conf").write_text(PROXY.format(folder=folder, user=key.replace(":", "_"), secret=secret))
    proxy = loadapp(str(folder / "proxy.conf"))
    serve(eventlet.listen(("127.0.0.1", port)), proxy).wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
