"""Every form of SPEC reaches the model as the value that it names."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn


class Show(nn.Module):
    """What TorchScript prints goes to stderr."""

    def forward(self, x: Tensor):
        real = x.double()
        print(x.shape, x.stride(), x.dtype, float(real.min()), float(real.max()))
        return x

    @torch.jit.export
    def content(self, x: Tensor):
        values: list[float] = x.double().flatten().tolist()
        print(x.shape, values)
        return x

    @torch.jit.export
    def plain(self, n: int, f: float, b: bool, s: str, ns: list[int], o: Tensor | None, k: int = 9):
        print(n, f, b, s, ns, o is None, k)
        return torch.zeros(1)

    @torch.jit.export
    def nested(self, x: Tensor, pair: tuple[Tensor, Tensor] | None, rest: list[Tensor]):
        print(x.shape, [0] if pair is None else pair[1].shape, [each.shape for each in rest])
        return x

    @torch.jit.export
    def named(self, ids: Tensor, mask: Tensor | None = None, types: Tensor | None = None):
        print(ids.shape, mask is None, types is None)
        return ids

    @torch.jit.export
    def layouts(self, batch: list[Tensor]):
        dense = [x.to_padded_tensor(0.0) if x.is_nested else x.to_dense() for x in batch]
        values: list[list[float]] = torch.stack(dense).flatten(1).double().tolist()
        print([x.layout for x in batch], values)
        return dense[0]

    @torch.jit.export
    def table(self, batch: dict[str, Tensor]):
        print(batch["ids"].shape, len(batch))
        return batch["ids"]


@pytest.fixture
def seen(lowtide, save):
    model = save(Show())

    def seen(*specs, method="forward"):
        done = lowtide("graph", model, "--input", *specs, "--method", method)
        return done.stderr.splitlines()[0]

    return seen


def test_shapes_as_people_write_them(seen):
    specs = ["2x3x4", "2,3,4", "[2,3,4]", "(2, 3, 4,)", "2X3X4", " 2 * 3 * 4:F32", "[2;3;4]"]
    assert seen("1", "none", *specs, method="nested") == f"[1] [0] {[[2, 3, 4]] * len(specs)}"


def test_a_mark_for_thousands_is_no_separator(seen):
    specs = ["1,024x2", "[1_024,2]", "(1,024, 2)", "1 024 \u00d7 2"]
    assert seen("1", "none", *specs, method="nested") == f"[1] [0] {[[1024, 2]] * len(specs)}"
    specs = ["int:16,000", "float:1", "bool:no", "str:a", "int:1,024x2", "none"]
    assert seen(*specs, method="plain") == "16000 1. False a [1024, 2] True 9"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("999:int64:5..8", "[999] [1] 4 5. 7."),
        ("999:-2..2:torch.int32", "[999] [1] 3 -2. 1."),
        ("999:int64:1,000..1,003", "[999] [1] 4 1000. 1002."),
        ("999:bool", "[999] [1] 11 0. 1."),
        ("2x2:long:1..1", "[2, 2] [2, 1] 4 1. 1."),
        ("():bf16:0.5..0.5", "[] [] 15 0.5 0.5"),
        ("2x3x4x5:channels_last:0..0", "[2, 3, 4, 5] [60, 1, 15, 3] 6 0. 0."),
    ],
)
def test_types_ranges_and_layout(seen, spec, expected):
    assert seen(spec) == expected


def test_a_float_range_is_filled(seen):
    low, high = map(float, seen("9999:-3..-1").split()[-2:])
    assert -3 <= low < -2.9
    assert -1.1 < high < -1


def test_plain_arguments_and_defaults(seen):
    specs = ["int:-16000", "float:0.5", "bool:True", "str:A b:c", "int:2,3", "None"]
    assert seen(*specs, method="plain") == "-16000 0.5 True A b:c [2, 3] True 9"
    specs = ["int:1", "int:2", "bool:false", "str:", "int:7", "3", "int:4"]
    assert seen(*specs, method="plain") == "1 2. False  [7] False 4"


def test_tuples_and_lists_take_inputs_in_a_row(seen):
    assert seen("1", "2", "3", "4", "5", method="nested") == "[1] [3] [[4], [5]]"
    assert seen("1", "none", "4", method="nested") == "[1] [0] [[4]]"


def test_a_file_may_hold_several_arguments(seen, tensors):
    one, two, three = torch.zeros(1), torch.zeros(2), torch.zeros(3)
    assert seen(tensors((one, (two, three), [two])), method="nested") == "[1] [3] [[2]]"
    assert seen(tensors([two, one]), method="named") == "[2] False True"
    batch = tensors({"types": one, "ids": two})
    assert seen(batch, method="named") == "[2] True False"
    assert seen(batch, method="table") == "[2] 2"


def hugging_face_batch(x, y):
    import tokenizers
    import transformers

    return transformers.BatchEncoding({"input": x, "labels": y}, encoding=tokenizers.Encoding())


def test_a_batch_may_bring_its_target(lowtide, mlp, tensors):
    x, y = torch.randn(8, 16), torch.randint(4, (8,))
    apart = ["--input", tensors(x, "x.pt"), "--target", tensors(y, "y.pt")]
    expected = lowtide.train(mlp, *apart, "--steps=2")["losses"]
    for batch in [(x, y), [x, y], {"Label": y, "image": x}, hugging_face_batch(x, y)]:
        assert lowtide.train(mlp, "--input", tensors(batch), "--steps=2")["losses"] == expected


class Masked(nn.Linear):
    def forward(self, x: Tensor, mask: Tensor | None = None):
        return x @ self.weight


def test_a_target_that_the_model_could_take_needs_the_loss_named(lowtide, save, tensors):
    model, x, y = Masked(4, 4), torch.randn(8, 4), torch.randn(8, 4)
    words = [save(model), "--input", tensors((x, y)), "--steps=1"]
    assert "name the loss" in lowtide("train", *words, "--budget=1GiB").stderr
    expected = nn.functional.mse_loss(model(x), y).item()
    assert lowtide.train(*words, "--loss=mse")["losses"] == [pytest.approx(expected)]


@pytest.mark.parametrize("form", ["slice", "npy", "fortran"])
def test_a_files_tensor_arrives_unchanged(seen, tensors, tmp_path, form):
    values = torch.arange(12).reshape(4, 3)[2:]
    path = tensors(values, "my batch.pt")
    if form != "slice":
        path = tmp_path / "batch.npy"
        np.save(path, np.asarray(values, order="F" if form == "fortran" else "C"))
    assert seen(path, method="content") == "[2, 3] [6., 7., 8., 9., 10., 11.]"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_layout_arrives_as_it_was_saved(lowtide, save, tensors):
    x = torch.tensor([[1.0, 2.0], [3.0, 0.0]])
    repeats = torch.sparse_coo_tensor([[1, 0, 0, 1], [0, 0, 1, 0]], [1.0, 1.0, 2.0, 2.0], (2, 2))
    batch = [x.to_sparse(), repeats, x.to_sparse(1), nn.Parameter(x.to_sparse())]
    batch += [x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr(1), x.to_sparse_bsc(1)]
    batch += [torch.nested.nested_tensor([x[0], x[1, :1]]), nn.Parameter(x)]
    done = lowtide("graph", save(Show()), "--input", tensors(batch), "--method", "layouts")
    values = ", ".join(["[1., 2., 3., 0.]"] * len(batch))
    assert f"[1, 1, 1, 1, 2, 4, 5, 6, 0, 0] [{values}]" in done.stderr


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("32x", "no such file"),
        ("missing/batch.pt", "no such file"),
        ("0x3", "1 or more"),
        ("2x3:float99", "float32"),
        ("2x3:int64:9..1", "the lower first"),
        ("2x3:int64:0..1", "leaves out its upper end"),
        ("2x3:uint8:0..300", "does not fit uint8"),
        ("2x3:int64:0..2.5", "whole number"),
        ("2x3:int64:0..30.000", "Write 30000"),
        ("16,384x2", "Write 16384"),
        ("[2x3,2x3]", "its own argument"),
        ("2x3:channels_last", "four or five"),
        ("9999999999x9999999999x9999999999", "larger than the device"),
        ("x".join(["1"] * 65), "at most 64"),
        ("int:1.5", "int:16000"),
        ("float:0,5", "with a point"),
        ("bool:maybe", "bool:true"),
    ],
)
def test_a_wrong_spec_says_how_to_write_it(lowtide, save, spec, words):
    assert words in lowtide.error("graph", save(nn.Identity()), "--input", spec)


def test_unusable_files_and_folders_are_named(lowtide, save, tensors, tmp_path):
    model = save(nn.Linear(2, 2))
    (tmp_path / "empty").mkdir()
    (tmp_path / "table.csv").write_text("1,2\n")
    np.save(tmp_path / "words.npy", np.array(["a"]))
    np.save(tmp_path / "short.npy", np.zeros(100))
    (tmp_path / "short.npy").write_bytes((tmp_path / "short.npy").read_bytes()[:-1])
    deep = torch.zeros(2)
    for _ in range(210):
        deep = (deep,)
    outside = torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False)
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    for path, words in [
        (tmp_path / "empty", "has no .pt"),
        (tmp_path / "table.csv", "not a file of tensors"),
        (tmp_path / "words.npy", "astype"),
        (tmp_path / "short.npy", "truncated"),
        (tensors([1, 2], "numbers.pt"), "holds no tensor"),
        (tensors(deep, "deep.pt"), "nested more than 200"),
        (tensors(outside, "outside.pt"), "found index 5"),
        (tensors(jagged, "jagged.pt"), "layout=torch.strided"),
    ]:
        message = lowtide.error("graph", model, "--input", path)
        assert str(path) in message
        assert words in message


def test_a_damaged_or_missing_batch_stops_training_before_it_starts(
    lowtide, save, tensors, tmp_path
):
    for name in ("x/1.pt", "x/2.pt", "x/3.pt", "y/1.pt", "y/2.pt"):
        tensors(torch.zeros(2), name)
    train = ["train", save(nn.Linear(2, 2)), "--budget", "1GiB", "--input", tmp_path / "x"]
    assert "3 batches and another has 2" in lowtide.error(*train, "--target", tmp_path / "y")
    (tmp_path / "x/3.pt").write_bytes(b"")
    assert "3.pt is empty" in lowtide.error(*train)


@pytest.mark.parametrize(("kept", "words"), [(-1, "is truncated"), (3, "is not a file of tensors")])
def test_a_cut_off_batch_is_found_before_any_is_used(lowtide, save, tmp_path, kept, words):
    (tmp_path / "x").mkdir()
    np.save(tmp_path / "x/1.npy", np.zeros(5, np.float32))  # The model would fail on this one.
    (tmp_path / "x/2.npy").write_bytes((tmp_path / "x/1.npy").read_bytes()[:kept])
    train = ["train", save(nn.Linear(2, 2)), "--budget", "1GiB", "--input", tmp_path / "x"]
    assert f"2.npy {words}" in lowtide.error(*train)
