// The kernel on NVIDIA. Each group of headers builds on those before it.
#pragma once

#include "platform/nvidia/warp.h"

#include "platform/nvidia/fragments.h"
#include "platform/nvidia/unit.h"

#include "platform/nvidia/producer.h"

#include "platform/gpu/entry.h"
