"""A generator and judge for the tree search. Each reply is a deterministic function of its request.

eyechart.synthesize(IMAGES, model="fake_synthesis_model:FakeSynthesisModel", out="chains")
"""

import hashlib
import json
import re
from itertools import batched
from typing import NamedTuple

import eyechart

CRITERIA = ("grounding", "support", "difficulty")


class Step(NamedTuple):
    level: int
    question: str
    answer: str


def compute_hash(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()


def get_prompt_name(schema):
    """Return the name of the prompt whose requests use `schema`."""
    fields = schema["properties"].get("1", {"properties": {}})["properties"]
    names_by_field = {"question": "generate", "grounding": "judge", "wrong_1": "distract", "A": "check"}
    return next((name for field, name in names_by_field.items() if field in fields), "blind")


def parse_candidates(prompt):
    """Return the steps that a judge prompt lists."""
    steps = []
    level = 0
    for line in prompt.splitlines():
        if match := re.match(r"Candidates for its next step, at level (\d+)", line):
            level = int(match[1])
        elif match := re.fullmatch(r"Candidate \d+\. Q: (.*?) A: (.*)", line):
            steps.append(Step(level, *match.groups()))
    return steps


class FakeSynthesisModel:
    """Records the requests by prompt name in `received_requests`. Tests override individual methods."""

    version = "1"

    def __init__(self):
        self.received_requests = {name: [] for name in ("generate", "judge", "distract", "check", "blind")}

    @property
    def call_count(self):
        return sum(map(len, self.received_requests.values()))

    def generate(self, requests):
        for request in requests:
            schema = json.loads(request.decoding.schema)
            pixels = [eyechart.load_image(image).getpixel((0, 0)) for image in request.images]
            self.received_requests[get_prompt_name(schema)].append(request)
            text = self.make_reply(request.text, schema, compute_hash(pixels, request.decoding.sample))
            yield eyechart.Reply(text, input_tokens=1000, output_tokens=100)

    def make_reply(self, prompt, schema, salt):
        prompt_name = get_prompt_name(schema)
        options = re.findall(r"(?m)^[A-D]\. (.*)", prompt)
        if prompt_name == "blind":
            return json.dumps({"answer": "ABCD"[self.guess_option(prompt, options)]})
        entries = []
        if prompt_name == "generate":
            level = int(re.search(r"is at level (\d+)", prompt)[1])
            for index in range(len(schema["properties"])):
                question, answer = self.make_step(level, compute_hash(salt, prompt, index))
                entries.append({"question": question, "answer": answer, "reasoning": "seen"})
        elif prompt_name == "judge":
            for step in parse_candidates(prompt):
                entries.append({"reason": "as graded", **dict(zip(CRITERIA, self.grade_step(step), strict=True))})
        elif prompt_name == "distract":
            for question in re.findall(r"Question \d+\. (.*)", prompt):
                distractors = self.make_distractors(question, salt)
                entries.append({f"wrong_{number}": text for number, text in enumerate(distractors, 1)})
        else:
            for question_options in batched(options, 4, strict=True):
                entries.append(dict(zip("ABCD", map(self.is_acceptable, question_options), strict=True)))
        return json.dumps(dict(enumerate(entries, 1)))

    def make_step(self, level, salt):
        return f"L{level} {salt[:24]}?", f"right {salt[24:48]}"

    def grade_step(self, step):
        """Return three grades from 5 to 10, so that about one step in six is rejected."""
        return [5 + byte % 6 for byte in bytes.fromhex(compute_hash(step))[:3]]

    def make_distractors(self, question, salt):
        return [f"wrong {compute_hash(question, salt, index)[:24]}" for index in range(3)]

    def is_acceptable(self, option):
        return not option.startswith("wrong")

    def guess_option(self, prompt, options):
        return 0

    def serve(self, call):
        """Handle one call of a ScriptedServer."""
        schema = call.body["response_format"]["json_schema"]["schema"]
        return self.make_reply(call.text, schema, compute_hash(call.images, call.body.get("seed")))
