"""One labeled set, and a function for each labeling tool that exports it."""

import base64
import io
import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

WIDTH, HEIGHT = 64, 48
NAMES = ('crack', 'rust')
COLORS = np.array([[0, 0, 0], [250, 50, 83], [52, 209, 183]], np.uint8)
# (class value, left, top, right, bottom) in inclusive pixels. In b, a small shape precedes a large one.
BOXES = {
    'a': [(1, 4, 6, 27, 29), (2, 36, 20, 63, 47)],
    'b': [(1, 20, 16, 33, 29), (2, 10, 8, 51, 39)],
    'c': [(2, 0, 0, 19, 23)],
    'empty': [],
}


def draw_box(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top : bottom + 1, left : right + 1] = 1
    return mask


def draw_mask(stem):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for value, *box in reversed(BOXES[stem]):
        mask[draw_box(*box) > 0] = value
    return mask


def get_corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding='utf-8')
    return path


def encode_png(mask):
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, 'PNG')
    return base64.b64encode(buffer.getvalue()).decode()


def encode_polygon(left, top, right, bottom):
    return [np.ravel(get_corners(left, top, right + 1, bottom + 1)).tolist()]


def encode_compressed_rle(*box):
    rle = coco_mask.encode(np.asfortranarray(draw_box(*box)))
    return {**rle, 'counts': rle['counts'].decode()}


def encode_uncompressed_rle(*box):
    pixels = draw_box(*box).ravel('F')
    starts = np.flatnonzero(np.diff(pixels, prepend=0))
    return {'size': [HEIGHT, WIDTH], 'counts': np.diff([0, *starts, pixels.size]).tolist()}


def write_images(root):
    for stem in BOXES:
        noise = np.random.default_rng(0).integers(5, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        save_image(COLORS[draw_mask(stem)] + noise, root / f'images/{stem}.png')
    return root / 'images'


def write_coco(root, encode=encode_polygon):
    content = {
        'images': [
            {'id': index, 'file_name': f'C:\\data\\{stem}.png', 'width': WIDTH, 'height': HEIGHT}
            for index, stem in enumerate(BOXES)
        ],
        'categories': [{'id': i, 'name': name} for i, name in enumerate(('all', *NAMES, 'unused'))],
        'annotations': [
            {'id': 10 * index + value, 'image_id': index, 'category_id': value}
            | {'segmentation': encode(*box)}
            for index, boxes in enumerate(BOXES.values())
            for value, *box in boxes
        ],
    }
    return write_text(root / 'coco.json', json.dumps(content, indent=1))


def write_labelme_file(path, shapes):
    size = {'imageWidth': WIDTH, 'imageHeight': HEIGHT}
    content = {'shapes': shapes, 'imagePath': f'..\\images\\{path.stem}.png', **size}
    return write_text(path, json.dumps(content, indent=1))


def write_labelme(root, directory='labelme'):
    for stem, boxes in BOXES.items():
        shapes = [
            {'label': NAMES[value - 1], 'shape_type': 'polygon', 'points': get_corners(*box)}
            for value, *box in boxes
        ]
        write_labelme_file(root / directory / f'{stem}.json', shapes)
    return root / directory


def write_yolo(root):
    write_text(root / 'data.yaml', 'train: images\nnames:\n  0: crack\n  1: rust\n  2: unused\n')
    for stem, boxes in BOXES.items():
        rows = [(v - 1, np.divide(get_corners(*box), (WIDTH, HEIGHT))) for v, *box in boxes]
        lines = [f'{index} {" ".join(f"{x:.6f}" for x in xy.ravel())}\n' for index, xy in rows]
        if lines:
            write_text(root / f'labels/{stem}.txt', ''.join(lines))
    return root / 'labels'


def write_cvat(root):
    lines = ['# label:color_rgb:parts:actions', 'background:0,0,0::', 'crack:250,50,83::']
    lines += ['rust:52,209,183::', 'unused:1,2,3::', '']
    write_text(root / 'cvat/labelmap.txt', '\n'.join(lines))
    for stem in BOXES:
        save_image(COLORS[draw_mask(stem)], root / f'cvat/SegmentationClass/{stem}.png')
        save_image(draw_mask(stem) * 7, root / f'cvat/SegmentationObject/{stem}.png')
    return root / 'cvat'


def write_roboflow(root):
    text = 'Pixel Value, Class\n0, background\n1, crack\n2, rust\n3, unused\n'
    write_text(root / 'images/_classes.csv', text)
    for stem in BOXES:
        save_image(draw_mask(stem), root / f'images/{stem}_mask.png')
    return root / 'images'


def write_class_directories(root):
    save_image(draw_mask('empty'), root / 'classes/crack/empty.png')
    for stem, boxes in BOXES.items():
        for value, *box in boxes:
            save_image(draw_box(*box) * 255, root / f'classes/{NAMES[value - 1]}/{stem}.png')
    return root / 'classes'


WRITERS = {
    'coco_polygons': write_coco,
    'coco_compressed_rle': lambda root: write_coco(root, encode_compressed_rle),
    'coco_uncompressed_rle': lambda root: write_coco(root, encode_uncompressed_rle),
    'coco_directory': lambda root: write_coco(root / 'images').parent,
    'labelme': write_labelme,
    'labelme_with_images': lambda root: write_labelme(root, 'images'),
    'yolo': write_yolo,
    'yolo_yaml': lambda root: write_yolo(root).parent / 'data.yaml',
    'yolo_root': lambda root: write_yolo(root).parent,
    'cvat': write_cvat,
    'cvat_masks': lambda root: write_cvat(root) / 'SegmentationClass',
    'roboflow': write_roboflow,
    'class_directories': write_class_directories,
}
