// The kernel on AMD. Each group of headers builds on those before it.
#pragma once

#include "platform/amd/wave.h"

#include "platform/amd/fragments.h"
#include "platform/amd/unit.h"

#include "platform/amd/producer.h"

#include "platform/gpu/entry.h"
