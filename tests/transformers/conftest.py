import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import ling_edge.transformers  # noqa: F401


@pytest.fixture(scope="session")
def folder(quantized):
    return quantized("miniature")


@pytest.fixture(scope="session")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, device_map="auto", dtype="auto", trust_remote_code=True)


@pytest.fixture(scope="session")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder, padding_side="left")


@pytest.fixture
def batch(tokenizer):
    """Two left-padded questions whose replies differ in length."""
    questions = ["Hello!", "My name is Alice. What is the capital of France?"]
    conversations = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, padding=True, return_tensors="pt")
