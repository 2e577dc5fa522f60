import numpy as np
import pytest
import torch
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage

from selftrain_det import UserError
from selftrain_det.modeling.build import build_detector
from selftrain_det.modeling.tta import Tta
from selftrain_det.structures.masks import decode_mask
from selftrain_det.structures.padded_detections import MaskedDetections
from support import TINY_MASK_OVERRIDES, build_tiny_config, generate_sample

# The second is a plain Detectron2 model, since the faster class lacks this pooler.
POOLERS = ["ROIAlignV2", "ROIAlign"]


def build_model_pair(pooler):
    heads = {"NUM_CLASSES": 3, "BATCH_SIZE_PER_IMAGE": 32, "POSITIVE_FRACTION": 1}
    overrides = {"MODEL.ROI_HEADS": heads, "MODEL.RPN.POST_NMS_TOPK_TRAIN": 29}
    overrides |= {"MODEL.ROI_BOX_HEAD.POOLER_TYPE": pooler, "TEST.DETECTIONS_PER_IMAGE": 8}
    cfg = build_tiny_config(**TINY_MASK_OVERRIDES | overrides)
    torch.manual_seed(0)
    detector, upstream = build_detector(cfg), GeneralizedRCNN(cfg)
    torch.nn.init.normal_(upstream.roi_heads.mask_head.predictor.weight)
    detector.load_state_dict(upstream.state_dict())
    return detector, upstream


def generate_masked_sample():
    """Each mask is the left half of its box, as a patch for us and as a bitmap for upstream."""
    sample = generate_sample(0)
    instances = sample["instances"]
    instances.gt_boxes.tensor = instances.gt_boxes.tensor // 2 * 2
    instances.gt_mask_patches = torch.zeros(3, 96, 96, dtype=torch.uint8)
    instances.gt_mask_patches[..., :48] = 255
    bitmaps = torch.zeros(3, *instances.image_size, dtype=torch.bool)
    for bitmap, box in zip(bitmaps, instances.gt_boxes.tensor.int(), strict=True):
        bitmap[box[1] : box[3], box[0] : (box[0] + box[2]) // 2] = True
    instances.gt_masks = BitMasks(bitmaps)
    return sample


@pytest.mark.parametrize("pooler", POOLERS)
def test_mask_loss_matches_upstream_and_skips_boxes_without_masks(pooler):
    (detector, upstream), sample = build_model_pair(pooler), generate_masked_sample()
    with EventStorage():
        actual, expected = (model([sample])["loss_mask"] for model in (detector, upstream))
        assert actual.item() == pytest.approx(expected.item(), rel=0.01)
        sample["instances"].gt_mask_patches.zero_()
        losses = detector([sample])
    assert losses["loss_mask"] == 0 < losses["loss_box_reg"]


@pytest.mark.parametrize("pooler", POOLERS)
@torch.no_grad()
def test_masks_match_upstream(pooler):
    detector, upstream = build_model_pair(pooler)
    samples = [generate_sample(0) | {"height": 128, "width": 192}, generate_sample(1, (70, 50))]
    results = detector.eval().predict(samples).copy_to_host([(128, 192), (70, 50)])
    for actual, output in zip(results, upstream.eval()(samples), strict=True):
        expected = output["instances"].pred_masks.numpy()
        assert expected.any()
        assert (np.array(list(map(decode_mask, actual.masks))) != expected).sum() <= 2


def test_tta_returns_masks_to_the_upright_frame():
    class PixelSegmenter:
        def predict(self, samples):
            masks = samples[0]["image"][None, :1].float() / 255
            boxes, scores = torch.tensor([[[0.0, 0, 8, 8]]]), torch.ones(1, 1)
            return MaskedDetections(boxes, scores, scores.long(), masks)

    image = generate_sample(0, (8, 8))["image"]
    fused = Tta("any").predict(PixelSegmenter(), [{"image": image}])
    torch.testing.assert_close(fused.masks[0, 0], image[0] / 255)


def test_detector_without_a_mask_head_is_rejected():
    with pytest.raises(UserError, match="RetinaNet has no mask head"):
        build_detector(build_tiny_config(MODEL__MASK_ON=True))


def test_mask_head_trains_in_mixed_precision():
    detector, _ = build_model_pair(POOLERS[0])
    with torch.autocast("cpu", torch.bfloat16):
        loss = detector([generate_masked_sample()])["loss_mask"]
    loss.backward()
    assert loss.dtype == torch.float32
    assert all(0 < x.grad.norm() < np.inf for x in detector.roi_heads.mask_head.parameters())
