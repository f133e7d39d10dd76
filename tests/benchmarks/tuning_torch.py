"""The recipe that `finetune` printed, written again with PyTorch and transformers' own preprocessing."""

import copy
import csv
import json
import math

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from torch import nn
from torch.nn import functional

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Call(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def published(name):
    """As a list of blocks, whose last is the old head. Batch norms are folded, as the exporter folds them."""
    if name == "mlp":
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    for module in model.modules():
        if isinstance(getattr(module, "normalization", None), nn.BatchNorm2d):
            module.convolution = nn.utils.fuse_conv_bn_eval(module.convolution, module.normalization)
            module.normalization = nn.Identity()
    if body := getattr(model, "resnet", None):
        blocks = [block for stage in body.encoder.stages for block in stage.layers]
        return nn.Sequential(body.embedder, *blocks, body.pooler, *model.classifier)
    layers = next(module for module in model.vit.modules() if isinstance(module, nn.ModuleList))
    first_token = Call(lambda x, norm: norm(x)[:, 0], model.vit.layernorm)
    return nn.Sequential(model.vit.embeddings, *layers, first_token, model.classifier)


def rows_of(path):
    if path.is_dir():
        return [{"image": file, "label": file.parent.name} for file in sorted(path.glob("*/*"))]
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def train_only_the_last(body, matrices):
    """The modules from that matrix on."""
    owners = [module for module in body.modules() if list(module.parameters(recurse=False))]
    products = [module for module in owners if isinstance(module, nn.Linear | nn.Conv2d)]
    for module in owners[: owners.index(products[-matrices]) if matrices else None]:
        module.requires_grad_(False)


class Blocks:
    """Images and tables. The blocks that are frozen run once."""

    def __init__(self, name, rows, matrices):
        whole = published(name)
        self.head = whole[-1] if name == "mlp" else None
        train_only_the_last(whole[:-1], matrices - (name == "mlp"))
        first = next(i for i, block in enumerate(whole) if any(p.requires_grad for p in block.parameters()))
        self.body, self.classes = whole[first:-1], sorted({row["label"] for row in rows})
        processor = name != "mlp" and transformers.AutoImageProcessor.from_pretrained(name)
        for row in rows:
            if processor:
                x = processor(Image.open(row["image"]).convert("RGB"), return_tensors="pt")["pixel_values"]
            else:
                x = torch.tensor([[float(cell) for key, cell in row.items() if key != "label"]])
            with torch.no_grad():
                row["x"] = whole[:first](x)

    def __call__(self, rows):
        labels = torch.tensor([self.classes.index(row["label"]) for row in rows])
        return self.body(torch.cat([row["x"] for row in rows])), labels


class Text:
    head = None

    def __init__(self, rows, matrices):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        self.body = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
        self.classes = sorted({label for row in rows for label in row.get("tags") or [row.get("label", "")]})
        train_only_the_last(self.body, matrices)

    def pooled(self, texts):
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return (self.body(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    def __call__(self, rows):
        """The features and their labels, or the anchors and the positives."""
        if "anchor" in rows[0]:
            return [functional.normalize(self.pooled([row[role] for row in rows])) for role in ("anchor", "positive")]
        if "text" in rows[0]:
            return self.pooled([row["text"] for row in rows]), torch.tensor(
                [self.classes.index(r["label"]) for r in rows]
            )
        inputs = self.tokenizer(
            [row["tokens"] for row in rows], is_split_into_words=True, padding=True, return_tensors="pt"
        )
        hidden = self.body(**inputs).last_hidden_state
        starts = [
            (i, inputs.word_to_tokens(i, word).start) for i, row in enumerate(rows) for word in range(len(row["tags"]))
        ]
        labels = torch.tensor([self.classes.index(tag) for row in rows for tag in row["tags"]])
        return hidden[tuple(zip(*starts))], labels


@torch.no_grad()
def whole(model, rows):
    return [torch.cat(part) for part in zip(*(model(rows[i : i + 32]) for i in range(0, len(rows), 32)))]


def judged(head, x, y):
    """The loss, and the accuracy or the recall at 1."""
    logits, labels = (20 * x @ y.T, torch.arange(len(x))) if head is None else (head(x), y)
    return functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean().item()


def ridge_head(x, labels, classes, confidence):
    one_hot, least = np.eye(classes)[labels], 1e-5 * float(x.square().sum())
    penalties = np.unique((np.geomspace(1e-5, 1, 21) * float(x.var(0).sum()) * len(x)).clip(least))
    ridge = RidgeCV(penalties, store_cv_results=True, scoring="neg_mean_squared_error").fit(x.double(), one_hot)
    left_out = torch.tensor(ridge.cv_results_[..., list(penalties).index(ridge.alpha_)])
    sharpness = min(np.geomspace(1, 32, 21), key=lambda s: functional.cross_entropy(s * left_out, labels))
    sharpness *= confidence
    head = nn.Linear(x.shape[1], classes)
    head.load_state_dict(
        {"weight": torch.tensor(sharpness * ridge.coef_), "bias": torch.tensor(sharpness * ridge.intercept_)}
    )
    return head


def scores(name, train, test, recipe, matrices):
    """On the test rows: the recipe's, and that of a logistic regression on the frozen features of all training rows."""
    train, test, fit, rng = rows_of(train), rows_of(test), recipe["fit"], np.random.default_rng(0)
    model = Text(train + test, matrices) if name == MINILM else Blocks(name, train + test, matrices)
    head, frozen = model.head, None
    if recipe["task"] != "embed":
        x, y = whole(model, train)
        frozen = (
            LogisticRegressionCV(Cs=np.geomspace(1e-3, 1e2, 6), cv=3, max_iter=300).fit(x, y).score(*whole(model, test))
        )
    rng.shuffle(train)
    held_out, train = train[: len(train) // 10], train[len(train) // 10 :]
    if fit["probe"]:
        head = ridge_head(*whole(model, train), len(model.classes), 1 / 3 if matrices else 1)
    trained, scale = nn.ModuleList([model.body, head or nn.Identity()]), recipe["grad"].get("rate_scale", {})
    groups = [{"params": [p for p in model.body.parameters() if p.requires_grad]}]
    groups += (
        [{"params": head.parameters(), "lr": fit["learning_rate"] * scale.get("new_head.weight", 1)}] if head else []
    )
    optimizer, batches = torch.optim.AdamW(groups, fit["learning_rate"]), math.ceil(len(train) / fit["batch_size"])
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, fit["warmup"], batches * fit["epochs"])
    best, stale = None, 0
    for _ in range(fit["epochs"]):
        for chosen in np.array_split(rng.permutation(len(train)), batches):
            optimizer.zero_grad()
            judged(head, *model([train[index] for index in chosen]))[0].backward()
            nn.utils.clip_grad_norm_(trained.parameters(), recipe["grad"]["clip_norm"])
            optimizer.step()
            schedule.step()
        loss, score = judged(head, *whole(model, held_out))
        stale += 1
        if best is None or (score, -loss.item()) > best[0]:
            best, stale = ((score, -loss.item()), copy.deepcopy(trained.state_dict())), 0
        if stale >= fit["patience"]:
            break
    trained.load_state_dict(best[1])
    return judged(head, *whole(model, test))[1], frozen
