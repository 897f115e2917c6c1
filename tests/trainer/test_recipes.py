import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch

from thinkworld_trainer.engine import Machine
from thinkworld_trainer.plan import Plan
from thinkworld_trainer.recipe_files import SHIPPED, load_recipe


@pytest.fixture
def written(tmp_path):
    def write(text, name="mine.toml"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return str(tmp_path / name)

    return write


def refusal(*arguments, **options):
    with pytest.raises((ValueError, OSError)) as raised:
        load_recipe(*arguments, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_every_shipped_recipe_parses_and_trains_something(name):
    recipe = load_recipe(name, overrides=["init=some/checkpoint"])
    assert recipe.vlm_sft.steps + recipe.action_sft.steps + recipe.rl.steps + recipe.post_train.steps > 0


def test_paper_is_table_5():
    paper = load_recipe("paper")
    vlm, action, rl = paper.vlm_sft, paper.action_sft, paper.rl
    assert paper.model.backbone == "Qwen/Qwen3-VL-2B-Instruct" and "MolmoAct2" in paper.model.expert_weights
    assert (vlm.steps, action.steps, rl.steps, paper.post_train.steps) == (150_000, 50_000, 2000, 0)
    assert action.current_view * action.steps == 5000 and action.max_fps == 30
    assert (vlm.batch, action.batch, rl.batch) == (128, 128, 128)
    assert (vlm.learning_rate, vlm.head_learning_rate, vlm.warmup, vlm.final_rate) == (1e-5, 1e-4, 0.05, 1)
    assert (action.learning_rate, action.learning_rate * action.final_rate) == (1e-4, 5e-5)
    assert (rl.learning_rate, rl.warmup * rl.steps, rl.final_rate) == (1e-6, 50, 1)
    assert vlm.future_weight == 3 and vlm.future_loss.smooth_l1_weight == 0.25 * 21.792413
    assert (rl.grpo.group_size, rl.grpo.kl, rl.grpo.replay_weight) == (4, 0.04, 0.001)
    assert paper.optimizer.model_dump() == {
        **{"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-8, "weight_decay": 0.1},
        **{"max_gradient_norm": 1, "muon": False},
    }
    assert paper.machine.zero_stage == 1
    stages = Plan(paper, [], Machine(paper.machine, torch.device("meta"))).stages
    assert [(stage.name, stage.seed) for stage in stages] == [("vlm_sft", 42), ("action_sft", 43), ("rl", 45)]


def test_the_phases_of_action_sft_have_the_papers_seeds(prepare):
    assert [stream.seed for stream in prepare("action_sft").streams] == [43, 44]


def test_later_layers_win(written):
    written('extends = "paper"\nseed = 1\n[rl]\nsteps = 7\nbatch = 9', "base.toml")
    mine = written('extends = "base.toml"\nrl.steps = 8\ndata.sources = [{ path = "a" }]')
    settings = [
        "seed=2",
        "data.sources.1.weight=0.5",
        "model.expert_weights=none",
        "model.backbone=~/my model",
    ]
    recipe = load_recipe(mine, ["b", "c"], settings)
    assert (recipe.seed, recipe.rl.steps, recipe.rl.batch, recipe.action_sft.max_fps) == (2, 8, 9, 30)
    assert [(source.path, source.weight) for source in recipe.data.sources] == [("b", None), ("c", 0.5)]
    assert recipe.model.expert_weights is None and recipe.model.backbone == "~/my model"


def test_a_file_from_windows_reads_the_same(written):
    text = "seed = 3\n[rl]\nsteps = 7\n"
    assert load_recipe(written(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())) == load_recipe(
        written(text)
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[rl]\nstepz = 3", "rl.stepz is not a setting (did you mean steps?)"),
        ("rl.steps = -1", "rl.steps: Input should be greater than or equal to 0"),
        ("rl.learning_rate = nan", "rl.learning_rate: Input should be a finite number"),
        ("model.backbone.widht = 3", "model.backbone.widht is not a setting (did you mean width?)"),
        ("rl = 3", "rl: Input should be a valid dictionary"),
        ("seed = = 3", "line 1"),
        ("seed = 3".encode("utf-16"), "UTF-8"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "papre"', "There is no recipe papre"),
        ('extends = "finetune"', "--set init=CHECKPOINT"),
        ("data.mixture.history_frames = 2", "model.prompt.history_frames"),
        ("a." * 2000 + "a = 1", "a is not a setting"),
        ("#" * 1_000_001, "over 1,000,000 bytes"),
    ],
    ids=range(13),
)
def test_a_mistake_in_a_file_gets_one_line(written, text, said):
    assert said in refusal(written(text))


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("paper", ["rl.steps"], "is not KEY=VALUE"),
        ("paper", ["rl.steps=many"], "rl.steps: Input should be a valid integer"),
        ("paper", ["model.prompt.blind=true", "init=x"], "model.prompt.blind has no effect, because init"),
        ("paper", ["init=x", "tokenizer.vocab_size=512"], "tokenizer.vocab_size has no effect, because init"),
        ("paper", ["tokenizer.pretrained=x", "tokenizer.tolerance=1"], "tokenizer.tolerance has no effect"),
        (
            "paper",
            ["post_train.lora_rank=8"],
            "post_train.lora_rank has no effect, because post_train.steps is 0",
        ),
        (
            "finetune",
            ["init=x", "vlm_sft.batch=8"],
            "vlm_sft.batch has no effect, because vlm_sft.steps is 0",
        ),
        ("smoke", ["model.target.model=x"], "model.target.model has no effect"),
        ("smoke", ["augmentation.degrees=3"], "because augmentation.images is false"),
        ("smoke", ["augmentation.color_noise=1"], "because model.backbone.vision is not set"),
        ("smoke", ["machine.zero_stage=2"], "Muon runs without ZeRO"),
    ],
)
def test_a_setting_that_is_wrong_or_would_be_ignored_gets_one_line(name, settings, said):
    assert said in refusal(name, overrides=settings)


def test_a_setting_is_not_mistaken_for_another_whose_name_it_begins_with():
    assert load_recipe("tiny", overrides=["augmentation.color_noise=0.5"]).augmentation.color_noise == 0.5


def test_init_overrules_a_shipped_model_but_not_the_users(written):
    base = written("[model.prompt]\nblind = true", "base.toml")
    assert "model.prompt.blind has no effect" in refusal(base, overrides=["init=x"])
    assert "model.prompt.blind has no effect" in refusal(written('extends = "base.toml"\ninit = "x"'))
    assert load_recipe(written('extends = "tiny"\ninit = "x"')).init == "x"


def test_a_stage_can_be_switched_off_over_its_settings_and_on_with_new_ones(written):
    assert load_recipe(written("rl.batch = 4"), overrides=["rl.steps=0"]).rl.steps == 0
    assert (
        load_recipe("paper", overrides=["post_train.lora_rank=8", "post_train.steps=5"]).post_train.lora_rank
        == 8
    )


def test_the_manuals_recipe_loads_and_its_settings_exist(written):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    assert load_recipe(written(re.search(r"```toml\n(.*?)```", manual, re.S)[1])).post_train.lora_rank == 16
    paper = load_recipe("paper")
    keys = [key for key in re.findall(r"`(\w+\.[\w.]+)`", manual) if not key.endswith((".json", ".html"))]
    for key in keys:
        if key.split(".")[0] in type(paper).model_fields:
            attrgetter(key)(paper)
    assert {f"machine.{name}" for name, _ in paper.machine} <= set(keys)


def test_the_papers_schedules():
    paper = load_recipe("paper")
    assert [paper.vlm_sft.lr_scale(step) for step in (0, 3749, 7499, 149_999)] == [1 / 7500, 0.5, 1, 1]
    assert [paper.rl.lr_scale(step) for step in (0, 24, 49, 1999)] == [1 / 50, 0.5, 1, 1]
    assert [paper.action_sft.lr_scale(step) for step in (499, 25_250, 49_999)] == pytest.approx(
        [1, 0.75, 0.5]
    )


def test_python_callers_pass_paths_and_values(written, tmp_path):
    recipe = load_recipe(
        Path(written("seed = 3")), tmp_path / "a", {"rl.steps": 5, "init": tmp_path, "rl.reward": max}
    )
    assert (recipe.seed, recipe.rl.steps, recipe.init, recipe.rl.reward) == (3, 5, str(tmp_path), max)
    assert [source.path for source in recipe.data.sources] == [str(tmp_path / "a")]


def test_sizes_that_a_pretrained_tower_does_not_use_are_named():
    settings = ["model.backbone.patch=8", "model.backbone.width=48"]
    (line,) = load_recipe("tiny", overrides=settings).unused_sizes()
    assert line.startswith("model.backbone.patch has no effect")
    assert not load_recipe("tiny").unused_sizes() + load_recipe("smoke", overrides=settings).unused_sizes()
