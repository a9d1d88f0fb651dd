"""Labels and normalization of CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton)."""

from pathlib import Path

from repmaf.data.preprocessing import Preprocessing

SIZE = (32, 32)

PREPROCESSING = {
    10: Preprocessing(size=SIZE, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616)),
    100: Preprocessing(size=SIZE, mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
}

_CLASS_NAMES = {
    10: "airplane automobile bird cat deer dog frog horse ship truck",
    100: """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
        butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
        crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house
        kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
        mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree
        plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew
        skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank
        telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf
        woman worm
    """,
}
LABELS = {class_count: tuple(names.split()) for class_count, names in _CLASS_NAMES.items()}
DIRECTORY_NAMES = {10: "cifar-10-batches-py", 100: "cifar-100-python"}


def detect_class_count(root: Path) -> int | None:
    """Return the class count (10 or 100) if `root` refers to CIFAR, or None otherwise.

    `root` must contain torchvision's CIFAR directory, or be "cifar10" or "cifar100" and not exist.
    """
    for class_count, directory_name in DIRECTORY_NAMES.items():
        is_dataset_name = str(root) == f"cifar{class_count}" and not root.exists()
        if (root / directory_name).is_dir() or is_dataset_name:
            return class_count
    return None
