"""Measure the request rate of `eyechart.run` against a server with fixed latency, relative to the ideal rate.

    python benchmarks/api_rate.py IMAGE_DIRECTORY

The server runs in another process on loopback. The run starts with an empty cache, and its total time covers imports,
reading the questions, hashing and encoding the images, requests, storage, scoring and the report with its thumbnails.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path


def run_server(latency_seconds: float, pipe: Connection) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from scripted_server import ScriptedServer

    arrival_times = []

    def send_reply(_: object) -> str:
        arrival_times.append(time.perf_counter())
        time.sleep(latency_seconds)
        return "A"

    with ScriptedServer(send_reply, record=False) as server:
        pipe.send(server.url)
        pipe.recv()
        pipe.send((server.max_in_flight_count, max(arrival_times) + latency_seconds - min(arrival_times)))


def write_questions(path: Path, image_paths: list[Path], questions_per_image: int) -> None:
    rows = (
        {
            "id": f"{image_path.name}-{index}",
            "images": [str(image_path)],
            "question": f"{index}?",
            "options": ["x", "y"],
            "answer": "A",
        }
        for image_path in image_paths
        for index in range(questions_per_image)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image_directory", type=Path, help="a directory of distinct JPEG images")
    parser.add_argument("--questions", type=int, default=3, help="questions per image")
    parser.add_argument("--parallel", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.5, help="the server's latency")
    arguments = parser.parse_args()
    image_paths = sorted(arguments.image_directory.absolute().glob("*.jpg"))
    client_pipe, server_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=run_server, args=(arguments.seconds, server_pipe), daemon=True).start()
    url = client_pipe.recv()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EYECHART_CACHE"] = directory
        questions_path = Path(directory, "questions.jsonl")
        write_questions(questions_path, image_paths, arguments.questions)
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        import eyechart

        result = eyechart.run(
            questions_path, model="openai:m", base_url=url, parallel=arguments.parallel, out=f"{directory}/run"
        )
        total_seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
    client_pipe.send("stop")
    reply_count = result.summary.correct
    if reply_count != len(image_paths) * arguments.questions:
        sys.exit("Some questions got no reply.")
    ideal_rate = arguments.parallel / arguments.seconds
    max_in_flight, request_seconds = client_pipe.recv()
    print(f"{reply_count:,} questions on {len(image_paths):,} images, at most {max_in_flight} in flight")
    print(f"Ideal rate: {ideal_rate:g} requests per second")
    for name, seconds in (
        ("From the first request to the last reply", request_seconds),
        ("The complete run", total_seconds),
    ):
        print(f"{name}: {seconds:.1f} s, {reply_count / seconds / ideal_rate:.1%} of the ideal rate")
    print(f"{1000 * cpu_seconds / reply_count:.1f} ms of CPU time per question")


if __name__ == "__main__":
    main()
