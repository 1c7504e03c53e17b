#pragma once

#include "kiln/optim/clip.h"
#include "kiln/optim/grad_scaler.h"
#include "kiln/optim/lbfgs.h"
#include "kiln/optim/muon.h"
#include "kiln/optim/optimizer.h"
#include "kiln/optim/rmsprop.h"
#include "kiln/optim/schedule.h"
