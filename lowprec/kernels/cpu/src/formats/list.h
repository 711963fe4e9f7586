// The block formats that the kernels know.
#pragma once
#include "iq4_nl.h"
#include "iq4_xs.h"
#include "q4_0.h"
#include "q4_1.h"
#include "q4_k.h"
#include "q5_0.h"
#include "q5_1.h"
#include "q5_k.h"
#include "q6_k.h"
#include "q8_0.h"

template <class... Formats> struct FormatList {};
using AllFormats = FormatList<Q4_0, IQ4_NL, Q5_0, Q8_0, Q4_1, Q5_1, IQ4_XS, Q4_K, Q5_K, Q6_K>;
