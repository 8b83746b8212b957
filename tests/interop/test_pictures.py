"""Pictures from MCP servers, and to and from OpenEnv servers."""

import contextlib
import json

import httpx
import PIL.Image
import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, McpEnv, Message, RemoteEnv, ToolCall
from agentgym.base.access import Access
from agentgym.core.messages import needs_eyes
from agentgym.gym.steps import read_start, read_step
from agentgym.interop.mcp.client import close_all
from agentgym.interop.openenv import wire
from agentgym.interop.web import BackgroundServer
from tests.support import serving
from tests.support.picture_files import BLUE, RED, data_url, encoded, picture
from tests.support.serving import SHOP, need_openenv, played

served = serving.served
NOTE = "[image/png content, not shown]"


@pytest.fixture(scope="module")
def mcp_url():
    from mcp.server import MCPServer
    from mcp.types import CallToolResult

    server = MCPServer("mirror", log_level="CRITICAL")

    @server.tool()
    def mirror(blocks: list[dict]) -> CallToolResult:
        return CallToolResult.model_validate({"content": blocks})

    with BackgroundServer(server.streamable_http_app(), Access(), 0) as running:
        yield f"{running.url}/mcp"
        close_all()


@pytest.fixture
def mirrored(mcp_url):
    def message(*blocks):
        with contextlib.closing(McpEnv(mcp_url, [{"prompt": "Look.", "answer": "-"}], stateless=True)) as env:
            env.reset(seed=0)
            [result] = read_step(env.step(ToolCall("mirror", {"blocks": list(blocks)}))).messages
        return result

    return message


def text_block(text):
    return {"type": "text", "text": text}


def image_block(data, kind="png"):
    return {"type": "image", "data": encoded(data), "mimeType": f"image/{kind}"}


def test_an_mcp_tools_pictures_take_the_places_of_their_notes(mirrored):
    resource = {"type": "resource", "resource": {"uri": "file:///a", "blob": encoded(BLUE), "mimeType": "image/png"}}
    message = mirrored(text_block("Before"), image_block(RED), text_block("after"), resource)
    assert message.content == f"Before\n{NOTE}\nafter\n{NOTE}"
    assert message.parts == ["Before\n", RED, "\nafter\n", BLUE]


def test_a_text_only_model_reads_the_note_even_when_the_result_is_cut(mirrored):
    from agentgym.chat.chat import Chat
    from tests.support import models

    chat = Chat(models.tokenizer("smollm2"))
    action = chat.written(chat.prompt([Message("user", "Look.")], []), Message("assistant", "Yes."), [])
    assert NOTE in chat.observation(action, [mirrored(image_block(RED))]).text
    cut = mirrored(text_block("a" * 5000), image_block(RED), text_block("b" * 5000))
    assert cut.images == (RED,)
    assert "characters cut" in chat.observation(action, [cut]).text


@pytest.mark.parametrize("kind", ["gif", "webp", "bmp"])
def test_other_formats_become_png(mirrored, kind):
    message = mirrored(image_block(picture("blue", kind=kind, lossless=True), kind))
    [image] = message.images
    assert (image.format, image.open().getpixel((0, 0))) == ("png", (0, 0, 255))
    assert message.content == f"[image/{kind} content, not shown]"


def test_an_animation_shows_its_first_frame_with_a_warning(mirrored):
    animation = picture("red", kind="GIF", save_all=True, append_images=[PIL.Image.new("RGB", (40, 32), "blue")])
    with pytest.warns(UserWarning, match="only its first frame"):
        [image] = mirrored(image_block(animation, "gif")).images
    assert image.open().getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (RED[:60], "damaged"),
        (picture("red", kind="GIF")[:30], "damaged"),
        (b"<svg/>", "not PNG, JPEG"),
        (picture(0, (4097, 4096), mode="1"), "4097 x 4096"),
        (picture(0, (4097, 4096), "GIF", "P"), "4097 x 4096"),
    ],
    ids=["cut png", "cut gif", "svg", "large png", "large gif"],
)
def test_a_picture_that_cannot_be_used_leaves_its_note_and_a_warning(mirrored, data, cause):
    with pytest.warns(UserWarning, match=cause):
        message = mirrored(image_block(data), image_block(BLUE))
    assert message.parts == [f"{NOTE}\n", BLUE]


def test_a_link_to_a_picture_is_not_followed(mirrored, tmp_path):
    (file := tmp_path / "a.png").write_bytes(RED)
    message = mirrored({"type": "resource_link", "uri": file.as_uri(), "name": "a", "mimeType": "image/png"})
    assert message.parts == [f"[link: {file.as_uri()}]"]


def look(colour: str) -> list:
    """Show a colour."""
    return ["It is", picture(colour), "as you see."]


def gallery():
    examples = [Message("user", "And this?", images=[BLUE], image_spans=[(4, 4)]), Message("assistant", "Blue.")]
    rows = [{"prompt": "What is <image> here?", "image": RED, "answer": "red"}]
    return agentgym.ToolEnv([look], rows, examples=examples)


def looker(messages, tools):
    calls = [ToolCall("look", {"colour": "blue"}), ToolCall("look", {"colour": "red"})]
    return "red" if messages[-1].role == "tool" else calls


def test_our_own_servers_pictures_arrive_at_their_places(served):
    url = served(gallery)
    [tree] = agentgym.collect(lambda: RemoteEnv(url), looker, sampler="tree")
    episode = tree.episodes[-1]
    assert [message.parts for message in episode.prompt.messages] == [
        ["And ", BLUE, "this?"],
        ["Blue."],
        ["What is ", RED, " here?"],
    ]
    assert [message.parts for message in episode.turns[0].observation.messages] == [
        ["It is", BLUE, "as you see."],
        ["It is", RED, "as you see."],
    ]
    assert played([tree]) == played(agentgym.collect(gallery, looker, sampler="tree"))


class Flash(agentgym.Env):
    """Its observations are pictures, and not text."""

    shows_images = True

    def reset(self, *, seed=None, options=None):
        return RED, super().reset(seed=seed, options=options)[1]

    def step(self, action):
        return ["Now", BLUE], 0.0, False, False, {}


def test_an_observation_that_is_a_picture_is_served(served):
    with contextlib.closing(RemoteEnv(served(Flash))) as env:
        assert read_start(*env.reset(seed=0)).parts == [RED]
        assert read_step(env.step("Go")).messages[0].parts == ["Now", BLUE]


@pytest.mark.parametrize(("env", "shows"), [(Flash, True), (gallery, True), (SHOP, False)], ids=["set", "tasks", "no"])
def test_whether_it_shows_pictures_is_carried_over(served, env, shows):
    with contextlib.closing(RemoteEnv(served(env))) as remote:
        remote.reset(seed=0)
        assert remote.shows_images is shows


def test_an_older_client_finds_only_the_fields_that_it_knows_and_each_picture_is_sent_once(served):
    url = served(gallery)
    about = httpx.get(f"{url}/agentgym").json()
    assert about["format"] == 1
    assert set(about["examples"][0]) == {"role", "content", "tool_calls", "reasoning", "call_id", "warning", "error"}
    reply = httpx.post(f"{url}/reset", json={"seed": 0})
    assert reply.json()["observation"]["images"] == [data_url(RED)]
    assert reply.text.count(encoded(RED)) == 1


def test_openenvs_tool_route_gives_image_content(served):
    need_openenv()
    from websockets.sync.client import connect

    call = {"id": 1, "method": "tools/call", "params": {"name": "look", "arguments": {"colour": "blue"}}}
    with connect(served(gallery).replace("http", "ws") + "/ws", proxy=None) as socket:
        for message in ({"type": "reset", "data": {}}, {"type": "mcp", "data": call}):
            socket.send(json.dumps(message))
            reply = json.loads(socket.recv())
    assert reply["data"]["result"]["content"][1:] == [image_block(BLUE)]


@pytest.mark.parametrize(
    ("limit", "error", "words"),
    [("MAX_PICTURE_BYTES", ConfigError, "a reply holds"), ("MAX_REPLY_BYTES", InfrastructureError, "a reply of over")],
)
def test_a_reply_that_is_too_large_says_so(served, monkeypatch, limit, error, words):
    monkeypatch.setattr(wire, limit, len(RED) - 1)
    with contextlib.closing(RemoteEnv(served(Flash))) as env, pytest.raises(error, match=f"{words}.*smaller"):
        env.reset(seed=0)


def test_a_path_in_place_of_a_picture_is_not_read(tmp_path):
    (file := tmp_path / "a.png").write_bytes(RED)
    with pytest.raises(InfrastructureError, match="not fetched"):
        wire.read_pictures({"observation": {"images": [str(file)]}})


@pytest.fixture(scope="module")
def foreign():
    need_openenv()
    from tests.support import openenv_servers

    with contextlib.ExitStack() as stack:
        apps = {name: openenv_servers.app(name) for name in ("screen", "camera")}
        yield {name: stack.enter_context(BackgroundServer(app, Access(), 0)).url for name, app in apps.items()}


def screens(url, screenshot, **options):
    with contextlib.closing(RemoteEnv(url, reset={"screenshot": screenshot}, **options)) as env:
        return read_start(*env.reset(seed=0)), read_step(env.step(NOTE)).messages[0]


@pytest.mark.parametrize(
    "screenshot",
    [data_url(RED), encoded(RED), image_block(RED), [[[255, 0, 0]] * 40] * 32],
    ids=["url", "base64", "block", "pixels"],
)
def test_a_foreign_observations_picture_stands_in_its_field(foreign, screenshot):
    first, second = screens(foreign["screen"], screenshot)
    assert json.loads(first.content) == {"page": "home", "screenshot": NOTE}
    assert first.parts == ['{"page": "home", "screenshot": "', RED, '"}']
    assert second.parts == [f'{{"page": "{NOTE}", "screenshot": "', RED, '"}']
    assert not needs_eyes(second)


def test_what_only_names_or_resembles_a_picture_stays_text(foreign, tmp_path):
    (file := tmp_path / "a.png").write_bytes(RED)
    named = [str(file), file.as_uri(), f"{foreign['screen']}/a.png", {"type": "image", "path": str(file)}, "/9j/a"]
    values = [*named, [[[1, 0, 0]] * 7] * 7]
    first, _ = screens(foreign["screen"], values)
    assert (first.images, json.loads(first.content)["screenshot"]) == ((), values)


def test_a_tasks_own_picture_comes_before_the_servers(foreign):
    photo = picture("red", kind="JPEG")
    data = [{"prompt": "Find <image>.", "image": BLUE}]
    first, _ = screens(foreign["screen"], encoded(photo), data=data, observation="screenshot")
    assert first.parts == ["Find ", BLUE, ".\n\n", photo]


def test_a_foreign_tools_picture_is_shown(foreign):
    with contextlib.closing(RemoteEnv(foreign["camera"])) as env:
        env.reset(seed=0)
        [message] = read_step(env.step(ToolCall("develop", {"data": encoded(RED)}))).messages
    assert (message.content, message.parts) == (NOTE, [RED])
