"""A custom model that wraps a transformers pipeline. From the repository root:

eyechart run src/eyechart/demo_data --model examples.custom_model:PipelineModel
"""

from functools import cached_property

import eyechart


class PipelineModel:
    version = "SmolVLM-256M, no tiling, 1"  # change this whenever the replies could change

    @cached_property
    def pipeline(self):  # loaded lazily, so that a run with only stored replies never loads the model
        import transformers

        pipeline = transformers.pipeline("image-text-to-text", "HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32")
        pipeline.processor.image_processor.do_image_splitting = False
        return pipeline

    def generate(self, requests):
        for request in requests:
            messages = [{"role": turn.role, "content": list(map(convert_part, turn.parts))} for turn in request.turns]
            max_tokens = request.decoding.max_tokens or 256
            outputs = self.pipeline(text=messages, max_new_tokens=max_tokens, return_full_text=False)
            yield outputs[0]["generated_text"]


def convert_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "image": eyechart.load_image(part)}
