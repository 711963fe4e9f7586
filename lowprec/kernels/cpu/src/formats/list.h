// The block formats that the kernels know.
#pragma once
#include "iq4_nl.h"
#include "q4_0.h"
#include "q5_0.h"
#include "q8_0.h"

template <class... Formats> struct FormatList {};
using AllFormats = FormatList<Q4_0, IQ4_NL, Q5_0, Q8_0>;
