"""Images and videos, on a small SmolVLM."""

import base64
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import media
from tests.support.deployment import Deployment, assert_error, eventually
from tests.support.families import IMAGE, TILE_TOKENS
from tests.support.media import asking, image_part, noise, video_part
from tests.support.streams import Stream

PICTURE, TILES = noise(300, 170), 3 * 2 + 1
LATENT_PAGES = 12  # the pages that the encoder outputs of four tiles take
FIELD = "messages[0].content"


class Host(ThreadingHTTPServer):
    """A local HTTP server that serves the image, or whatever else the path asks for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.paths = f"127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or path)
        self.end_headers()
        try:
            self.wfile.write(media.saved(PICTURE))
            while path == "/endless":
                self.wfile.write(bytes(1 << 20))
        except OSError:
            pass


@pytest.fixture(scope="module")
def hosts():
    with Host() as allowed, Host() as other:
        yield allowed, other
        allowed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module")
def cluster(family, hosts, tmp_path_factory):
    with Deployment(family("smolvlm"), tmp_path_factory.mktemp("media")) as cluster:
        cluster.master(f"--allowed-media-domains={hosts[0].address}", "--video-frames=6")
        cluster.node("prefill", "--page-size=16", f"--latent-tokens={LATENT_PAGES * 4 * TILE_TOKENS}")
        cluster.node("decode", "--page-size=16", "--kv-tokens=3000", "--latent-tokens=1", unhurried=True)
        cluster.wait_for_nodes(2)
        yield cluster
        cluster.wait_until_clean()


def answer(cluster, *parts, **options):
    (choice,), usage = cluster.choices(asking(*parts), **{"max_tokens": 6, "logprobs": True, **options})
    return choice["logprobs"], usage


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_the_cache_tells_images_apart_and_knows_one_again(cluster):
    words = "Some words that fill a page or two before the picture: "
    first, other, again = (
        answer(cluster, words, image_part(p), cache_salt="a") for p in (PICTURE, noise(300, 170, 1), PICTURE)
    )
    assert first[0] == again[0] != other[0]
    assert (cached(first[1]), cached(other[1])) == (0, 64)  # up to the first placeholder
    assert cached(again[1]) > TILES * TILE_TOKENS
    assert other[0] == answer(cluster, words, image_part(noise(300, 170, 1)))[0]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_second_request_encodes_nothing_unless_it_is_another_tenants(kind, cluster):
    film = media.film([noise(64, 48, seed) for seed in range(70)])
    part, pieces = (image_part(PICTURE), TILES) if kind == "image" else (video_part(film), 6)
    for words, salt, encoded in (("One", "b", pieces), ("Another", "b", 0), ("One", "c", pieces)):
        before = cluster.metric("media_encoded_total", role="prefill")
        scores, _ = answer(cluster, words, part, cache_salt=salt)
        assert cluster.metric("media_encoded_total", role="prefill") - before == encoded
        assert scores == answer(cluster, words, part)[0]
    assert cluster.metric("media_encoded_total", role="decode") == 0


def test_every_route_counts_the_images_tokens(cluster):
    messages, url = asking(image_part(PICTURE), "Hi"), media.data_url(media.saved(PICTURE))
    tokens = cluster.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens.count(IMAGE) == TILES * TILE_TOKENS
    assert cluster.choices(messages, max_tokens=1)[1]["prompt_tokens"] == len(tokens)
    assert cluster.http.post("/tokens", json={"messages": messages}).json() == {"ntokens": len(tokens)}

    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"}]
    response = cluster.openai.responses.create(input=[{"role": "user", "content": content}], max_output_tokens=1)
    assert response.usage.input_tokens == len(tokens)

    files = {"multimodal_params": {"images": [{"type": "base64", "data": url.partition(",")[2]}]}}
    for text in ("<user><image>Hi", "<user>Hi"):
        assert cluster.http.post("/tokens", json={"text": text, **files}).json() == {"ntokens": len(tokens)}
        assert cluster.http.post("/generate", json={"inputs": text, **files}).json()["prompt_tokens"] == len(tokens)
    assert_error(cluster.http.post("/tokens", json={"text": "<image><image>", **files}), 400, "text")

    for path, body in (("/tokens", {"messages": messages}), ("/tokenize", {"prompt": "Hi"})):
        assert_error(cluster.http.post(path, json=body | files), 400, "multimodal_params")

    coarse = cluster.http.post("/tokenize", json={"messages": asking(image_part(PICTURE, detail="low"))})
    assert coarse.json()["tokens"].count(IMAGE) == TILE_TOKENS
    reply = cluster.post(asking(image_part(PICTURE), "x" * 2900))
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_placeholder_that_is_spelled_out_is_no_image(cluster):
    def count(*messages):
        return cluster.choices(list(messages), max_tokens=1)[1]["prompt_tokens"]

    (shown,) = asking(image_part(PICTURE))
    assert count(*asking("<image>", image_part(PICTURE), "<image>")) == count(shown) + 2 * len("<image>")
    assert count({"role": "user", "content": "<image>"}) == len("^<user><image>")
    assert count({"role": "system", "content": "<image>"}, shown) == count(shown) + len("<system>") + 1


def test_more_images_at_once_than_the_pool_holds_take_turns_and_too_many_for_it_are_refused(cluster):
    questions = [(image_part(noise(99, 99, seed)), image_part(noise(99, 99, seed % 3)), "?") for seed in range(8)]
    alone = [answer(cluster, *parts, max_tokens=1)[0] for parts in questions]
    with cluster.connect(asking(*questions[0]), cache_salt="d"):
        pass  # the other requests take over any encoding that this one began
    together = [cluster.background.submit(answer, cluster, *parts, max_tokens=1, cache_salt="d") for parts in questions]
    assert [each.result()[0] for each in together] == alone

    reply = cluster.post(asking(*(image_part(noise(99, 99, seed)) for seed in range(5))))
    assert reply.status_code == 400
    assert f"15 pages of the latent pool are needed, and {LATENT_PAGES} are free" in reply.text


@pytest.mark.slow
def test_choices_that_are_preempted_encode_their_image_again(family, cluster, tmp_path):
    request = {"n": 3, "max_tokens": 90, "logprobs": True}
    expected = cluster.choices(asking(image_part(PICTURE)), **request)
    with Deployment(family("smolvlm"), tmp_path) as small:
        small.serve("--unified=1", "--kv-tokens=256", "--page-size=16", "--no-prefix-cache")
        assert small.choices(asking(image_part(PICTURE)), **request) == expected
        assert small.metric("preemptions_total") > 0
        small.wait_until_clean()


def enormous_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + media.saved(PICTURE)[33:]


def test_bad_files_are_refused_and_a_stream_beside_them_goes_on(cluster):
    film, small = media.film([PICTURE] * 20), image_part(noise(8, 8), detail="low")
    refused = [
        ([image_part(b"not a picture")], "not a PNG"),
        ([image_part(media.saved(PICTURE)[:3000])], "damaged"),
        ([image_part(media.saved(PICTURE, "BMP"))], "not a PNG"),
        ([image_part(enormous_png())], "30000 x 30000 pixels"),
        ([image_part(bytes(33 << 20))], "larger than 33,554,432 bytes"),
        ([image_part("data:image/png;base64,é!")], "not valid base 64"),
        ([image_part("data:image/png,plain")], "not a PNG"),
        ([image_part(media.saved(PICTURE, "JPEG")[:20] + b"\xff" * 1_000_000)], "mostly filler"),
        ([image_part(base64.b64encode(media.saved(PICTURE)).decode())], "must come as data:"),
        ([image_part("file:///picture.png")], "must begin with data:"),
        ([{"type": "image_url", "image_url": 5}], "a part must be like"),
        ([video_part(film[: len(film) // 2])], "damaged"),
        ([video_part(b"ffconcat version 1.0\nfile clip.mp4\n")], "not an MP4"),
        ([media.audio_part(media.wav(media.chirp(1)))], "takes no audio"),
        ([small] * 33, "at most 32 files"),
        ([image_part(noise(8, 8))] * 32, "maximum context length"),
    ]
    with Stream(cluster, [1, 2, 3]) as neighbour:
        for parts, complaint in refused:
            assert_error(reply := cluster.post(asking(*parts)), 400, FIELD)
            assert complaint in reply.json()["error"]["message"]
        eventually(lambda: len(neighbour) > 5)
    assert neighbour.reader.result() is None


def test_only_listed_hosts_are_asked_even_after_a_redirect(cluster, hosts):
    allowed, other = hosts
    expected = answer(cluster, image_part(PICTURE))
    for path in ("/picture", "/to?/picture", f"/to?http://{allowed.address}/picture"):
        assert answer(cluster, image_part(f"http://{allowed.address}{path}")) == expected
    answer(cluster, image_part(f"http://{allowed.address}/picture?signature=a%2Fb%3A%7E"))
    assert allowed.paths[-1] == "/picture?signature=a%2Fb%3A%7E"
    for url, complaint in {
        f"http://{other.address}/picture": "not among --allowed-media-domains",
        f"http://{allowed.address}@{other.address}/picture": "not among --allowed-media-domains",
        f"http://{allowed.address}/to?http://{other.address}/picture": "not among --allowed-media-domains",
        f"http://{allowed.address}/to?file:///picture.png": "must begin with",
        f"http://{allowed.address}/loop": "redirected more than 5 times",
        f"http://{allowed.address}/missing": "answered 404",
        f"http://{allowed.address}/endless": "larger than",
    }.items():
        assert_error(reply := cluster.post(asking(image_part(url))), 400, FIELD)
        assert complaint in reply.text
    assert other.paths == []


@pytest.mark.parametrize(
    "part", [image_part(PICTURE), video_part(b"film"), media.audio_part(b"sound")], ids=["image", "video", "audio"]
)
def test_a_model_without_an_encoder_takes_no_file(part, unified):
    assert_error(reply := unified.post(asking("Hi", part)), 400, FIELD)
    assert reply.json()["error"]["code"] == "unsupported_media"
