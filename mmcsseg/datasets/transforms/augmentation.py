"""The crops and color augmentation that the papers use for training and evaluation."""

import math
from functools import partial

import cv2
import mmcv
import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS

from ...utils.validation import Pair, PositiveFloat, PositiveInt


@TRANSFORMS.register_module()
class RandomResizedCropFlip(BaseTransform):
    """Resize a random box of the image to a square, and mirror it half of the time.

    Unlike mmseg's ``RandomResize`` and ``RandomCrop`` it never pads, and resizes only what it keeps.

    Args:
        size: The side of the result.
        area: The range of the box's area over the image's. A box that does not fit is resampled.
        aspect: The range of its width over its height.
    """

    def __init__(
        self,
        size: PositiveInt,
        area: Pair[PositiveFloat] = (0.5, 2.0),
        aspect: Pair[PositiveFloat] = (3 / 4, 4 / 3),
    ) -> None:
        self.size = size
        self.area = area
        self.aspect = aspect

    def transform(self, results: dict) -> dict:
        image_height, image_width = results['img'].shape[:2]
        for _ in range(10):
            area = np.random.uniform(self.area[0], self.area[1]) * image_height * image_width
            aspect = math.exp(np.random.uniform(*np.log(self.aspect)))
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= image_height and 0 < width <= image_width:
                top = np.random.randint(image_height - height + 1)
                left = np.random.randint(image_width - width + 1)
                break
        else:
            height = min(image_height, round(image_width / self.aspect[0]))
            width = min(image_width, round(image_height * self.aspect[1]))
            top, left = (image_height - height) // 2, (image_width - width) // 2
        return _crop(results, (top, left, height, width), self.size, np.random.rand() < 0.5)


@TRANSFORMS.register_module()
class ResizedCenterCrop(BaseTransform):
    """Resize the central square of the image and of its labels. Evaluation uses the resized labels.

    Args:
        size: The side of the result.
    """

    def __init__(self, size: PositiveInt) -> None:
        self.size = size

    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape[:2]
        side = min(height, width)
        results['ori_shape'] = (self.size, self.size)
        return _crop(results, ((height - side) // 2, (width - side) // 2, side, side), self.size)


@TRANSFORMS.register_module()
class RandomBlurJitterGrey(BaseTransform):
    """The augmentation with which the self-adaptation paper trains on the source domain.

    It always blurs, jitters the colors with probability 0.5, and converts to gray with
    probability 0.1.
    """

    def transform(self, results: dict) -> dict:
        image = cv2.GaussianBlur(results['img'], (0, 0), np.random.uniform(0.1, 2))
        if np.random.rand() < 0.5:
            adjustments = [
                (mmcv.adjust_brightness, 0.7, 1.3),
                (mmcv.adjust_contrast, 0.7, 1.3),
                (mmcv.adjust_color, 0.7, 1.3),
                (partial(mmcv.adjust_hue, backend='pillow'), -0.1, 0.1),
            ]
            for index in np.random.permutation(len(adjustments)):
                adjust, low, high = adjustments[index]
                image = adjust(image, np.random.uniform(low, high))
        if np.random.rand() < 0.1:
            image = mmcv.gray2bgr(mmcv.bgr2gray(image))
        return {**results, 'img': np.ascontiguousarray(image)}


def _crop(results: dict, box: tuple[int, int, int, int], size: int, flip: bool = False) -> dict:
    top, left, height, width = box
    for key in ['img', *results.get('seg_fields', ())]:
        interpolation = cv2.INTER_LINEAR if key == 'img' else cv2.INTER_NEAREST_EXACT
        cropped = results[key][top : top + height, left : left + width]
        resized = cv2.resize(cropped, (size, size), interpolation=interpolation)
        results[key] = cv2.flip(resized, 1) if flip else resized
    results['img_shape'] = (size, size)
    return results
