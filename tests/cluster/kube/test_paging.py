"""Lists over a link that fails, in ways that the real server cannot be made to."""

import asyncio
from urllib.parse import parse_qsl, urlsplit

import pytest

from cluster.kube import paging, protobuf
from cluster.kube.client import ApiError
from workers.model.protobuf import define_messages

MESSAGES = define_messages(
    {"List": "1 metadata Meta, 2 items *bytes", "Meta": "2 version string, 3 token string"}
)
ITEMS = [b"%05d" % number for number in range(6000)]


class Link:
    """It fails half way through any page of more than `most` objects."""

    def __init__(self, most, error=None):
        self.most, self.error, self.limits = most, error, []

    async def chunks(self, method, url, timeout):
        query = dict(parse_qsl(urlsplit(url).query))
        start, limit = int(query.get("continue", 0)), int(query["limit"])
        self.limits.append(limit)
        token = str(start + limit) if start + limit < len(ITEMS) else ""
        page = MESSAGES["List"](
            metadata={"version": "7", "token": token}, items=ITEMS[start : start + limit]
        )
        body = protobuf.wrap(page, "v1")
        if not start or limit <= self.most:
            yield body
            return
        yield body[: body.index(page.items[len(page.items) // 2]) - 2]  # between two items
        if self.error:
            raise self.error


def read(link):
    async def items():
        pages = paging.pages(link, "/pods", {}, as_protobuf=True)
        return [item async for page in pages for item in page["items"]]

    return list(dict.fromkeys(asyncio.run(items())))


@pytest.mark.parametrize("error", [None, ApiError(0, "timed out"), ApiError(500, "too large")])
def test_a_page_that_fails_half_way_is_asked_for_again_in_smaller_ones(error):
    assert read(link := Link(3000, error)) == ITEMS
    assert link.limits == [500, 20_000, 2500, 2500, 2500]


@pytest.mark.parametrize(("status", "requests"), [(410, 2), (0, 4)])
def test_a_list_that_cannot_go_on_fails(status, requests):
    with pytest.raises(ApiError, match="no more"):
        read(link := Link(0, ApiError(status, "no more")))
    assert len(link.limits) == requests
