import torch

from distrl.envs.spaces.parts import Part
from distrl.networks.inputs import input_for


def test_running_statistics_equal_those_of_all_the_data():
    layer = input_for(Part((), "vector", (3,), "float32"), 1, normalize=True)
    data = torch.randn(900, 1, 3) * torch.tensor([1e-4, 1, 300]) + torch.tensor([0, -2, 5000])
    for batch in data.split([100, 1, 799]):
        layer.observe(batch)
    expected = (data - data.mean(0)) / data.std(0, correction=0)
    torch.testing.assert_close(layer(data), expected[:, 0], atol=1e-3, rtol=1e-3)


def test_a_constant_column_stays_at_zero():
    layer = input_for(Part((), "vector", (2,), "float32"), 1, normalize=True)
    data = torch.tensor([0.0, 1234.567]).expand(77, 1, 2)
    for _ in range(5):
        layer.observe(data)
    assert layer(data).abs().max() < 0.1


def test_each_element_and_frame_is_one_hot_in_its_own_place():
    layer = input_for(Part((), "category", (2,), "uint8", (0, 0), (2, 3)), 2, normalize=True)
    values = torch.tensor([[[1, 0], [0, 2]]], dtype=torch.uint8)
    assert layer(values).tolist() == [[0, 1, 1, 0, 0, 1, 0, 0, 0, 1]]


def test_a_grid_of_small_codes_is_standardised_by_channel_and_a_picture_only_scaled():
    def prepared(side):
        layer = input_for(
            Part((), "image", (2, side, side), "uint8", channels="first", scale=1 / 255), 1, True
        )
        images = torch.randint(3, (50, 1, 2, side, side), dtype=torch.uint8)
        images[:, :, 1] *= 100
        layer.observe(images)
        return layer(images)

    torch.testing.assert_close(prepared(7).std((0, 2, 3)), torch.ones(2), atol=0.01, rtol=0)
    torch.testing.assert_close(prepared(40).amax((0, 2, 3)), torch.tensor([2, 200]) / 255)
