"""Named programs that change while the server runs, and the tensors that they wait for."""

import signal
from concurrent.futures import ThreadPoolExecutor

import halfpipe
import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import eventually, free_address, refused, scrape
from tritonclient.utils import InferenceServerException

X = np.ones((1, 2), np.float16)
SEARCH = "x: f16[B, K]\ndb.vectors: f16[N, K]\ny = x @ db.vectors.T * db.scale"


def answer(server, name):
    try:
        return server.run(halfpipe.Named(name), {"x": X})["y"][0, 0]
    except halfpipe.Error as error:
        return error.code.name


def infer(client, name):
    tensor = triton.InferInput("x", X.shape, "FP16").set_data_from_numpy(X)
    return client.infer(name, [tensor]).as_numpy("y")


def times(factor):
    return f"x: f16[B, 2]\ny = x * {factor}"


def test_files_come_change_break_and_go(start_server, tmp_path):
    server = start_server(f"--programs={tmp_path}")
    path = tmp_path / "scale.hp"
    for factor in (2, 3):
        path.write_text(times(factor))
        eventually(lambda factor=factor: answer(server, "scale") == factor)
    path.write_text(times("secret(4)"))
    eventually(lambda: "position=2:9" in server.log())
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log().count(f"cannot load {path}") == 2)
    assert answer(server, "scale") == 3 and "secret" not in server.log()
    path.unlink()
    eventually(lambda: answer(server, "scale") == "NOT_FOUND")


def test_no_call_fails_while_a_link_to_the_folder_is_swapped(start_server, tmp_path):
    def publish(version):
        (tmp_path / str(version)).mkdir()
        for name in "ab":
            (tmp_path / f"{version}/{name}.hp").write_text(times(version))
        (tmp_path / "next").symlink_to(str(version))
        (tmp_path / "next").rename(tmp_path / "current")

    def watch():
        seen = [1]
        while seen[-1] != 4:
            seen += [answer(server, name) for name in "ab"]
            assert seen[-3] <= seen[-2] <= seen[-1]

    publish(1)
    server = start_server(f"--programs={tmp_path}/current")
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        for version in (2, 3, 4):
            publish(version)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda version=version: answer(server, "a") == version)
        watcher.result()


def test_readiness_and_metadata_follow_the_tensors(start_server, tmp_path):
    (tmp_path / "search.hp").write_text(SEARCH)
    server = start_server(f"--programs={tmp_path}")
    client = triton.InferenceServerClient(server.address)

    def expect_not_ready(words):
        assert client.is_server_ready() and not client.is_model_ready("search")
        for ask in (client.get_model_metadata, client.get_model_config, lambda n: infer(client, n)):
            with pytest.raises(InferenceServerException, match=words):
                ask("search")

    expect_not_ready("lacks 'db.scale', 'db.vectors'")
    for route in (server.wire.run, server.wire.stream):
        with refused("NOT_FOUND", "lacks 'db.scale', 'db.vectors'"):
            route("", {"x": X}, program_name="search")
    server.put("db.scale", X[0, :1])
    for rows, columns in [(5, 7), (3, 2)]:
        server.put("db.vectors", np.ones((rows, columns), np.float16))
        assert client.is_model_ready("search")
        metadata, config = client.get_model_metadata("search"), client.get_model_config("search")
        assert metadata.inputs[0].shape == config.config.input[0].dims == [-1, columns]
        assert metadata.outputs[0].shape == config.config.output[0].dims == [-1, rows]
    assert infer(client, "search").tolist() == [[2, 2, 2]]

    server.put("db.vectors", np.ones((3, 2), np.float32))
    expect_not_ready("but is declared")
    server.put("db.vectors", X, ttl=0.1)
    eventually(lambda: server.names() == ["db.scale"])
    expect_not_ready("lacks 'db.vectors'")
    server.client.delete(prefix="db")
    expect_not_ready("lacks 'db.scale', 'db.vectors'")
    assert "db." not in server.log()


def test_only_served_programs_have_metrics(start_server, tmp_path):
    (tmp_path / "scale.hp").write_text(times(2))
    (tmp_path / 'se"arch.hp').write_text(SEARCH)
    (tmp_path / "\udcff.hp").write_text(times(2))  # not UTF-8
    address = free_address()
    server = start_server(f"--programs={tmp_path}", f"--metrics_listen={address}")
    server.run(halfpipe.Named("scale"), {"x": X})
    list(server.client.stream(halfpipe.Named("scale"), {"x": X}))
    infer(triton.InferenceServerClient(server.address), "scale")
    server.run(times(2), {"x": X})
    with refused("INVALID_ARGUMENT"):
        server.run(halfpipe.Named("scale"))
    assert answer(server, "secret") == "NOT_FOUND"

    metrics = scrape(address)
    assert not [name for name in metrics if "secret" in name]
    assert metrics['halfpipe_program_runs_total{program="scale",status="OK"}'] == 3
    assert metrics['halfpipe_program_runs_total{program="scale",status="INVALID_ARGUMENT"}'] == 1
    assert metrics['halfpipe_program_run_seconds_count{program="scale"}'] == 4
    search_is_ready = r'halfpipe_program_ready{program="se\"arch"}'
    assert metrics[search_is_ready] == 0
    server.put("db.vectors", X)
    server.put("db.scale", X[0, :1])
    eventually(lambda: scrape(address)[search_is_ready] == 1)

    (tmp_path / "scale.hp").unlink()
    (tmp_path / "draft.hp").write_text("(")
    eventually(lambda: not [name for name in scrape(address) if "scale" in name or "draft" in name])
    eventually(lambda: scrape(address)["halfpipe_broken_program_files"] == 1)
