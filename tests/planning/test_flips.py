import pytest

from selftrain_det import UserError
from selftrain_det.data.labeled import load_labeled
from selftrain_det.planning.flips import plan_flips
from support import SHARED_DIRECTORY, requires_shared_data


@requires_shared_data
@pytest.mark.parametrize(
    "annotation_file, expected",
    [("deeppcb/labeled.json", "any"), ("coco/annotations/instances_train2017.json", "horizontal")],
)
def test_only_orientation_invariant_datasets_get_all_flips(annotation_file, expected):
    dataset, _ = load_labeled(SHARED_DIRECTORY / "datasets" / annotation_file)
    try:
        flips = plan_flips(dataset)
    except UserError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    assert flips == expected
