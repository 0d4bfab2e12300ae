import pytest

from efficientdet.data.sampler import BatchSampler


@pytest.mark.parametrize(("num_images", "batch_size"), [(10, 4), (12, 4), (9, 1), (7, 100)])
def test_an_epoch_has_each_image_once_in_an_order_that_the_seed_and_the_epoch_decide(num_images, batch_size):
    def order(seed, epoch):
        return [index for indices, _ in BatchSampler(num_images, batch_size, seed).batches(epoch) for index in indices]

    assert sorted(order(0, 0)) == list(range(num_images))
    assert order(0, 1) == order(0, 1) and order(0, 0) != order(0, 1) != order(1, 1)


def test_a_resumed_epoch_is_the_rest_of_the_whole_one():
    sampler = BatchSampler(10, 4, seed=0)
    assert list(sampler.batches(1, images_used=4)) == list(sampler.batches(1))[1:]
