"""Models of transformers, built small and random."""

import json

import torch
import transformers

NAMES = {0: "tench, Tinca tinca", 1: "daisy", 2: "great white shark, man-eater"}
COLOURS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FAMILIES = {
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 28}},
    ),
    "vit": (
        {"image_size": 32, "patch_size": 8, "hidden_size": 16, "initializer_range": 0.3, **SMALL},
        {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
    ),
    "mobilevit": (
        {"image_size": 32, "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        {
            "image_processor_type": "MobileViTImageProcessor",
            "size": {"shortest_edge": 36},
            "crop_size": {"height": 32, "width": 32},
        },
    ),
}


def write_model(family, folder):
    network, processor = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, id2label=NAMES, **network)
    torch.manual_seed(0)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | COLOURS))
    return folder
