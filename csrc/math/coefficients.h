// Written by fit.py. The errors are those of exact arithmetic.
#pragma once

#include "scalar.h"

namespace glu::math {

// 2^x.
template <Precision P, class V>
GLU_INLINE V exp2_of_fraction(V x) {
  if constexpr (P <= Precision::Half) {
    // On [0, 1], relative error 2.9e-06.
    return horner(x, 1.0, 0.69304478, 0.241280807, 0.0522411578, 0.0134275115);
  } else if constexpr (P <= Precision::Single) {
    // On [0, 1], relative error 8.2e-08.
    return horner(x, 1.0, 0.693151313, 0.240164433, 0.0557999774, 0.00901693342, 0.00186717946);
  } else {
    // On [0, 1], relative error 2.2e-16.
    return horner(x, 1.0, 0.693147180559909, 0.24022650696094693, 0.055504108632581178,
                  0.009618129384502561, 0.0013333544568149856, 0.00015403939787042226,
                  1.5244895018076141e-5, 1.3310808091647119e-6, 9.4696137088821263e-8,
                  9.9354101506599721e-9);
  }
}

// (2^x - 1) / x.
template <Precision P, class V>
GLU_INLINE V exp2_secant(V x) {
  if constexpr (P <= Precision::Single) {
    // On [0, 1], relative error 1.3e-08.
    return horner(x, 0.693147181, 0.240226949, 0.055497688, 0.00964798336, 0.00127374746,
                  0.000206438078);
  } else {
    // On [0, 1], relative error 2.1e-17.
    return horner(x, 0.69314718055994531, 0.24022650695909836, 0.055504108664938192,
                  0.0096181291056322006, 0.0013333558314982453, 0.00015403522246696056,
                  1.5252976372440519e-5, 1.3210891964536121e-6, 1.0233455133870481e-7,
                  6.6463387889572509e-9, 6.0996168507592909e-10);
  }
}

// Phi(-x) exp(x^2 / 2). In single precision the error may be 20 times as large past 2.
template <Precision P, class V>
GLU_INLINE V scaled_normal_tail(V x) {
  if constexpr (P <= Precision::Half) {
    // On [0, 15], relative error 2.8e-05.
    return quotient<P>(horner(x, 0.5, 0.278043182, 0.0622394342),
                       horner(x, 1.0, 1.35452468, 0.70195598, 0.15584211));
  } else if constexpr (P <= Precision::Single) {
    // On [0, 15], relative error 9.9e-08.
    return quotient<P>(horner(x, 0.5, 0.346434562, 0.110506849, 0.0148935771),
                       horner(x, 1.0, 1.49074993, 0.910502847, 0.276679629, 0.0373412864));
  } else {
    // On [0, 39], relative error 5.3e-17.
    return quotient<P>(
        horner(x, 0.5, 0.77462012747238234, 0.59367193183061656, 0.28906090166877491,
               0.09757535804429011, 0.023583866504230209, 0.0040809603968142098,
               0.00048918156789980352, 3.7138800877877626e-5, 1.3803748777442966e-6),
        horner(x, 1.0, 2.3471248157476234, 2.5600785164237902, 1.7131680384255352,
               0.78126667007513526, 0.25462840393827056, 0.060335263210475038, 0.010322543875360658,
               0.0012296564364257415, 9.3093168364217385e-5, 3.4600866981546093e-6));
  }
}

}  // namespace glu::math
