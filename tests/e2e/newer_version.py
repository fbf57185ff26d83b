"""`berth`, told that the server's version is the one in a file. No newer server can be had."""

import os
from pathlib import Path

from cluster.cli import main
from cluster.kube.client import ApiClient
from cluster.replica import preflight

read = ApiClient.read


def version():
    return Path(os.environ["VERSION_FILE"]).read_text()


async def read_with_the_version_replaced(client, path, *args, **options):
    answer = await read(client, path, *args, **options)
    if path == "/version":
        return {"gitVersion": version()}
    return answer


if __name__ == "__main__":
    preflight._ASK_FOR_VERSION_EVERY = 0.1
    ApiClient.read = read_with_the_version_replaced
    main()
