"""Structural re-parameterization: conversion of a training form to a deploy form."""
