"""Rank sentences by their similarity to a query, with all-MiniLM-L6-v2 from Hugging Face.

    pip install "tokenizers>=1"
    python examples/embed_sentences.py [QUERY SENTENCE...] [--device cpu]

The model (Apache-2.0, 90 MB) is downloaded once.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import fusewright.onnxruntime as ort

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I speed up my neural network?",
    "Knead the dough for ten minutes, then let it rise.",
    "Fusing GPU kernels makes model inference faster.",
    "The night train to Vienna leaves at nine.",
]


def embed(sentences: list[str], device: str) -> np.ndarray:
    """One unit vector for each sentence: the mean of its tokens' vectors."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    session = ort.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device=device)
    tokenizer.padding = Padding()  # To the longest sentence, not to the file's fixed length.
    encodings = tokenizer.compile().encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    [tokens] = session.run(None, feed)
    totals = (tokens * mask[..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="the query comes first")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    query, *others = arguments.sentences
    vectors = embed(arguments.sentences, arguments.device)
    print(query)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], others, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
