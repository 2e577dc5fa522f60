"""Color operations on (H, W, 3) uint8 RGB arrays, as AutoAugment defines them."""

import cv2
import numpy as np

_LEVELS = np.arange(256)
_SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _apply_lut(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Map intensities through a table of shape (256,), or (256, 3) for separate channels."""
    return cv2.LUT(image, np.ascontiguousarray(table.clip(0, 255), np.uint8).reshape(256, 1, -1))


def _blend(base: np.ndarray, image: np.ndarray, factor: float) -> np.ndarray:
    # OpenCV rounds where the definition truncates.
    return cv2.addWeighted(image, factor, base, 1 - factor, -0.499)


def _compute_histograms(image: np.ndarray) -> list[np.ndarray]:
    return [cv2.calcHist([image], [c], None, [256], [0, 256]).ravel().astype(int) for c in range(3)]


def convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return _blend(convert_to_grayscale(image), image, factor)


def adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return _apply_lut(image, _LEVELS * factor)


def adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = round(float(np.dot(cv2.mean(image)[:3], (0.299, 0.587, 0.114))))
    return _apply_lut(image, mean + factor * (_LEVELS - mean))


def adjust_sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    smoothed = cv2.filter2D(image, -1, _SMOOTHING_KERNEL)
    smoothed[[0, -1]], smoothed[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return _blend(smoothed, image, factor)


def equalize(image: np.ndarray) -> np.ndarray:
    tables = []
    for counts in _compute_histograms(image):
        step = (counts.sum() - counts[counts > 0][-1]) // 255
        tables.append((counts.cumsum() - counts + step // 2) // step if step else _LEVELS)
    return _apply_lut(image, np.stack(tables, axis=1))


def stretch_contrast(image: np.ndarray) -> np.ndarray:
    tables = []
    for channel in cv2.split(image):
        low, high = channel.min(), channel.max()
        tables.append((_LEVELS - low) * 255 // (high - low) if high > low else _LEVELS)
    return _apply_lut(image, np.stack(tables, axis=1))


def invert(image: np.ndarray) -> np.ndarray:
    return ~image


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    return image & np.uint8(0xFF00 >> bits & 0xFF)


def solarize(image: np.ndarray, threshold: int) -> np.ndarray:
    if threshold > 255:
        return image
    return _apply_lut(image, np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS))


def solarize_add(image: np.ndarray, addition: int) -> np.ndarray:
    return _apply_lut(image, np.where(_LEVELS < 128, _LEVELS + addition, _LEVELS))


def adjust_hue(image: np.ndarray, shift: float) -> np.ndarray:
    """Rotate the hue by `shift`, a fraction of the color circle."""
    levels = np.stack([(_LEVELS + round(180 * shift)) % 180, _LEVELS, _LEVELS], axis=1)
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    return cv2.cvtColor(_apply_lut(hsv, levels), cv2.COLOR_HSV2RGB)


def apply_cutout(image: np.ndarray, center: np.ndarray, half_size: int, fill: int) -> np.ndarray:
    (left, top), (right, bottom) = np.maximum(center - half_size, 0), center + half_size
    image = image.copy()
    image[top:bottom, left:right] = fill
    return image
