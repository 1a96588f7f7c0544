"""Rigid transforms, and 3D boxes as rows of (x, y, z, width, length, height, yaw, vx, vy)."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

# Corner 4 i + 2 j + k lies at the front if i is 1, on the left if j is 1, and at the top if k is 1.
_CORNER_SIGNS = np.array(list(product((-0.5, 0.5), repeat=3)))
# Each face's corners, counter-clockwise when seen from outside: front, back, left, right and top.
BOX_FACES = np.array([[4, 6, 7, 5], [0, 1, 3, 2], [2, 3, 7, 6], [0, 4, 5, 1], [1, 5, 7, 3]])


def convert_quaternions(quaternions: ArrayLike) -> np.ndarray:
    """Converts (w, x, y, z) quaternions to rotation matrices [N, 3, 3]."""
    rows = np.reshape(quaternions, (-1, 4))
    return Rotation.from_quat(rows, scalar_first=True).as_matrix() if len(rows) else np.empty((0, 3, 3))


def convert_to_quaternions(rotations: np.ndarray) -> np.ndarray:
    return Rotation.from_matrix(rotations).as_quat(scalar_first=True) if len(rotations) else np.empty((0, 4))


def build_poses(rotations: np.ndarray, translations: ArrayLike) -> np.ndarray:
    """Returns homogeneous matrices [..., 4, 4] for `rotations` [..., 3, 3] and `translations` [..., 3]."""
    poses = np.zeros((*rotations.shape[:-2], 4, 4))
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotations, translations, 1
    return poses


def build_yaw_rotations(yaws: ArrayLike) -> np.ndarray:
    cosine, sine, zero = np.cos(yaws), np.sin(yaws), np.zeros_like(yaws)
    return np.stack([cosine, -sine, zero, sine, cosine, zero, zero, zero, zero + 1], -1).reshape(*zero.shape, 3, 3)


def compute_yaws(rotations: np.ndarray) -> np.ndarray:
    return np.arctan2(rotations[..., 1, 0], rotations[..., 0, 0])


def compose_camera_matrix(intrinsics: ArrayLike, camera_to_lidar: ArrayLike) -> np.ndarray:
    """Returns the 4x4 lidar-to-image matrix, given 3x3 `intrinsics` and the camera's 4x4 pose in the lidar frame."""
    return build_poses(np.asarray(intrinsics, float), 0) @ np.linalg.inv(np.asarray(camera_to_lidar, float))


def transform_points(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Applies affine `matrices` [..., 4, 4] to `points` [..., 3]. A camera's gives (u * depth, v * depth, depth)."""
    return (matrices[..., :3, :3] @ points[..., None])[..., 0] + matrices[..., :3, 3]


def transform_boxes(poses: np.ndarray, boxes: np.ndarray, rotations: np.ndarray | None = None) -> np.ndarray:
    """Moves `boxes` [N, 9] by rigid `poses`, and keeps them upright. `rotations` [N, 3, 3] replace their yaws."""
    rotations = build_yaw_rotations(boxes[:, 6]) if rotations is None else rotations
    velocities = (poses[..., :2, :2] @ boxes[:, 7:, None])[..., 0]
    yaws = compute_yaws(poses[..., :3, :3] @ rotations)
    return np.column_stack([transform_points(poses, boxes[:, :3]), boxes[:, 3:6], yaws, velocities])


def compute_corners(boxes: np.ndarray) -> np.ndarray:
    """Returns the corners [N, 8, 3] of `boxes` [N, 9]."""
    offsets = _CORNER_SIGNS * boxes[:, None, [4, 3, 5]]
    return offsets @ build_yaw_rotations(boxes[:, 6]).transpose(0, 2, 1) + boxes[:, None, :3]
