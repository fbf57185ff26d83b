"""Which proxy is chosen. The expectations are those of Go's httpproxy package."""

import pytest
from yarl import URL

from cluster.kube.proxies import proxy_for


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("10.96.0.1", "", False),
        ("10.96.0.1", "*", True),
        ("10.96.0.1", "a.test, 10.96.0.1 ,", True),
        ("10.96.0.1", "10.96.0.0/12", True),
        ("10.96.0.1", "10.96.3.4/16", True),
        ("10.96.0.1", "10.97.0.0/16,fd00::/8,not/a/range", False),
        ("10.96.0.1", "0.1,.0.1", False),
        ("10.96.0.1", "10.96.0.1:443", True),
        ("10.96.0.1:6443", "10.96.0.1:443", False),
        ("[fd00::1]", "fd00::/108", True),
        ("[fd00::1]", "fd00:0::1", True),
        ("[fd00::1]", "[fd00::1]:443", True),
        ("[fd00::1]", "[fd00::1]:80", False),
        ("api.corp.test", "CORP.test", True),
        ("api.corp.test", ".corp.test", True),
        ("api.corp.test", "*.corp.test", True),
        ("corp.test", ".corp.test", False),
        ("corp.test", "corp.test:443", True),
        ("notcorp.test", "corp.test", False),
        ("api.corp.test", "10.0.0.0/8,,", False),
        ("localhost", "", True),
        ("127.0.0.2", "", True),
        ("[::1]", "", True),
    ],
)
def test_no_proxy(server, no_proxy, direct):
    environ = {"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": no_proxy}
    assert (proxy_for(URL(f"https://{server}"), "", environ) is None) == direct


@pytest.mark.parametrize(
    ("scheme", "proxy_url", "environ", "chosen"),
    [
        ("https", "", {"HTTPS_PROXY": "http://a", "https_proxy": "http://b"}, "http://a"),
        ("https", "", {"HTTPS_PROXY": "", "https_proxy": "b:3128"}, "http://b:3128"),
        ("https", "", {"HTTP_PROXY": "http://a", "ALL_PROXY": "http://b"}, None),
        ("http", "", {"HTTP_PROXY": "http://a", "HTTPS_PROXY": "http://b"}, "http://a"),
        ("https", "", {"HTTPS_PROXY": "ftp://a", "no_proxy": "api.test"}, None),
        ("https", "socks5://c", {"HTTPS_PROXY": "http://a", "NO_PROXY": "*"}, "socks5://c"),
    ],
)
def test_precedence(scheme, proxy_url, environ, chosen):
    assert proxy_for(URL(f"{scheme}://api.test"), proxy_url, environ) == (chosen and URL(chosen))


@pytest.mark.parametrize("value", ["ftp://me:s3cret@a", "http://me:s3cret@a:port", "http://"])
def test_an_unusable_proxy_is_named_and_not_quoted(value):
    with pytest.raises(ValueError, match="HTTPS_PROXY") as refused:
        proxy_for(URL("https://api.test"), "", {"HTTPS_PROXY": value})
    assert "s3cret" not in str(refused.value)
