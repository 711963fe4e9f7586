from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["lowprec", "lowprec.*"]), "lowprec.recipes", "lowprec.configs"],
    package_dir={"lowprec": "lowprec", "lowprec.recipes": "recipes", "lowprec.configs": "configs"},
    package_data={"lowprec": ["py.typed"], "lowprec.configs": ["*.yaml", "*.jsonl"]},
)
